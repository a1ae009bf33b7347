"""Processes that take calls off the core loop, which alone could keep only a few CPUs busy.

Each has its own loop, templates and spares. Sessions stay in the interpreter's own process.
"""

from __future__ import annotations

import asyncio
import io
import logging
import operator
import time
from typing import Any

from kernelexec.backends.nodes.channel_link import ChannelLink
from kernelexec.backends.nodes.child import start_child
from kernelexec.backends.nodes.member import Member
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import KernelExecError, SandboxError
from kernelexec.sandbox.descriptors import own
from kernelexec.sandbox.limits.budget import MemoryBudget
from kernelexec.sandbox.limits.ledger import Ledger
from kernelexec.sandbox.pending_kill import has_been_killed

_log = logging.getLogger(__name__)
_COUNTING_SECONDS = 0.5
CALLS_A_LOOP = 100  # In a second. More would take a third of a loop's time.
_IDLE_SECONDS = 300
_CLOSE_SECONDS = _RESTART_SECONDS = 10
_running_calls = operator.attrgetter("running_calls")


class _WorkerLink(ChannelLink):
    title = "A worker process"
    failure: type[KernelExecError] = SandboxError

    def __init__(self, settings: Settings, ledger: Ledger, row: int, tasks: BackgroundTasks) -> None:
        self.row = row
        self._ledger = ledger
        self._tasks = tasks
        self._process, connection = start_child("kernelexec.backends.local.worker", ledger.fileno())
        self.status = own(io.FileIO(f"/proc/{self._process.pid}/status"))
        super().__init__(connection)
        self.channel.send(("begin", settings, row, logging.getLogger("kernelexec").getEffectiveLevel()))

    def _hear_news(self, message: Any) -> None:
        match message:
            case ("log", name, level, text):
                logging.getLogger(name).log(level, "%s", text)

    def kill(self) -> None:
        if not self.is_alive:
            return
        super().kill()
        self._process.kill()
        self.status.close()
        self._ledger.clear(self.row)
        self._tasks.start(self._reap())

    async def _reap(self) -> None:
        await in_thread(self._process.wait)


class Workers:
    """With `workers` unset, they come and go with the rate of calls."""

    def __init__(self, settings: Settings, most: int, concurrency: int, budget: MemoryBudget) -> None:
        self._is_fixed = settings.workers is not None
        self._most = most
        self._settings = settings.model_copy(update={"workers": 0, "concurrency": concurrency})
        self._ledger = budget.ledger
        self._ledger.share(self._most)
        self._links: dict[Member, _WorkerLink] = {}
        self._wanted = self._most if self._is_fixed else 0
        self._no_start_before = 0.0
        self._calls = 0
        self._counted_since = time.monotonic()
        self._tasks = BackgroundTasks()
        self._tending: asyncio.Task[None] | None = None

    def choose(self) -> Member | None:
        """The worker for a new call, unless the core loop is to run it."""
        self._calls += 1
        self._start_tending()
        chosen = min(self.ready()[: self._wanted], key=_running_calls, default=None)
        # Under load, the look would slow the one process that admits every call.
        if chosen and not chosen.running_calls and has_been_killed(self._links[chosen].status):
            return None
        return chosen

    def ready(self) -> list[Member]:
        return [member for member, link in self._links.items() if member.pool_size and link.is_alive]

    async def started(self) -> list[Member]:
        """Wait for those that are wanted now."""
        self._start_tending()
        self._retire()
        self._fill_up()
        while any(link.is_alive and not (member.pool_size or member.failure) for member, link in self._links.items()):
            await asyncio.sleep(_COUNTING_SECONDS / 10)
        return self.ready()

    def _start_tending(self) -> None:
        if self._tending is None or self._tending.done():
            self._counted_since = time.monotonic()
            self._tending = self._tasks.start(self._tend())

    async def _tend(self) -> None:
        while self._links or self._calls or self._wanted:
            self._fill_up()
            await asyncio.sleep(_COUNTING_SECONDS)
            now = time.monotonic()
            loops = int(self._calls / (now - self._counted_since) / CALLS_A_LOOP)
            self._calls, self._counted_since = 0, now
            if not self._is_fixed:
                # A worker that has been warmed up costs nothing to keep in use, for as long as any is needed.
                self._wanted = min(self._most, max(2 * loops, len(self._links))) if loops else 0
            self._retire()

    def _fill_up(self) -> None:
        rows = sorted(set(range(1, self._most + 1)) - {link.row for link in self._links.values()})
        missing = self._wanted - len(self._links) if time.monotonic() >= self._no_start_before else 0
        for row in rows[: max(0, missing)]:
            try:
                link = _WorkerLink(self._settings, self._ledger, row, self._tasks)
            except OSError as error:
                _log.warning("A worker process could not be started: %s", error.strerror)
                break
            self._links[Member(link)] = link
        for member, link in self._links.items():
            if link.is_alive:
                member.probe_if_not_ready()

    def _retire(self) -> None:
        for member, link in list(self._links.items()):
            if not link.is_alive or (not self._is_fixed and member.idle_seconds > _IDLE_SECONDS):
                del self._links[member]
                self._tasks.start(member.close(_CLOSE_SECONDS))
            if not link.is_alive and member.failure:  # It did not start, and the next may fare no better.
                self._no_start_before = time.monotonic() + _RESTART_SECONDS

    async def close(self) -> None:
        self._most = self._wanted = 0
        if self._tending:
            self._tending.cancel()
        members, self._links = list(self._links), {}
        await asyncio.gather(*(member.close(_CLOSE_SECONDS) for member in members))
        await self._tasks.wait()
        self._ledger.close()
