"""How much memory one sandbox has, and how it has grown. budget.py decides by these."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.sandbox.protocol import Sandbox

_log = logging.getLogger(__name__)
LEAST_GROWTH = MIB
_GROWTH_HALF_LIFE_SECONDS = 2
_STILL_SECONDS = 0.02  # One that has not grown for this long is not growing.


@dataclass(eq=False)
class Account:
    """One sandbox's."""

    sandbox: Sandbox
    stop_growth: Callable[[], Awaitable[None]]
    is_claimed: bool = False
    is_closing: bool = False
    used: int = 0
    growth: float = 0  # Of late.
    used_in_good_times: int = 0  # When there was last room for all, or when it was last stopped.
    _is_busy: bool = False
    _has_just_rested: bool = False  # What it has grown by since the last look is the work of a cell that has ended.
    _measured_at: float = 0
    _grew_at: float = 0
    _used_then: int = 0

    def set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        if not is_busy:
            self._has_just_rested = True
            self.growth = 0

    @property
    def is_in_use(self) -> bool:
        """Whether a cell is running, or has only just ended."""
        return self._is_busy or self._has_just_rested

    @property
    def is_active(self) -> bool:
        return self.is_in_use or self.growth > LEAST_GROWTH

    @property
    def is_growing(self) -> bool:
        return self.is_claimed and not self.is_closing and self._measured_at - self._grew_at < _STILL_SECONDS

    @property
    def excess(self) -> int:
        return self.used - self.used_in_good_times if self.is_claimed and not self.is_closing else 0

    def measure(self) -> None:
        with ignoring((OSError, ValueError), _log, "measuring a sandbox, which may have gone"):
            is_settled, self._has_just_rested = self._has_just_rested and not self._is_busy, False
            used = self.sandbox.memory_used()
            now = time.monotonic()
            fading = 0.5 ** ((now - self._measured_at) / _GROWTH_HALF_LIFE_SECONDS)
            self.growth = 0 if is_settled else max(0, self.growth * fading + used - self.used)
            self._used_then = min(self._used_then, used)
            if used > self._used_then + LEAST_GROWTH:
                self._grew_at, self._used_then = now, used
            self.used_in_good_times = min(self.used_in_good_times, used)
            self.used = used
            self._measured_at = now
