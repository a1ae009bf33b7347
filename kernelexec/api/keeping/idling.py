"""When a session that is not in use is due to be parked or closed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from kernelexec.api.keeping.roster import Roster

_FIRST_URGENT_RETRY_SECONDS = 1
_LONGEST_RETRY_SECONDS = 3600
_MOST_DOUBLINGS = 32


class IdleClock:
    def __init__(self, roster: Roster) -> None:
        self.users = 0
        self.last_used = time.time()
        self.failures = 0  # To park it, since it was last used.
        self.is_wanted = False  # By another process.
        self.was_dropped = False  # By its program, which has no id for it.
        self._roster = roster
        self._timer: asyncio.TimerHandle | None = None

    def begin_use(self) -> None:
        self.users += 1

    def end_use(self) -> None:
        self.users -= 1
        self.failures = 0
        self.last_used = time.time()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def start(self, on_idle: Callable[[], None]) -> None:
        idle_seconds = self._roster.settings.idle_seconds
        if idle_seconds and not self.users:
            self._timer = asyncio.get_running_loop().call_later(self._seconds_to_wait(idle_seconds), on_idle)

    def _seconds_to_wait(self, idle_seconds: float) -> float:
        is_urgent = self._roster.store and (self.is_wanted or self.was_dropped or self._roster.is_stopping)
        if not self.failures:
            return 0 if is_urgent else idle_seconds
        first_pause = _FIRST_URGENT_RETRY_SECONDS if is_urgent else idle_seconds
        pause = first_pause * 2.0 ** min(self.failures, _MOST_DOUBLINGS)
        return min(pause, max(first_pause, _LONGEST_RETRY_SECONDS))
