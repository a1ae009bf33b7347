"""One budget of memory for all of an interpreter's sandboxes, on any runtime, with or without cgroups."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from kernelexec.common.sizes import GIB, MIB, machine_cpus, size_text
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import CapacityError
from kernelexec.sandbox.limits import hierarchy
from kernelexec.sandbox.protocol import Sandbox

_log = logging.getLogger(__name__)
_NEW_SANDBOX_BYTES = 24 * MIB
_GROWTH_A_CPU = 4 * GIB  # Bytes a second, at the very most.
_GROWTH_HALF_LIFE_SECONDS = 2
_LEAST_GROWTH = MIB
_STILL_SECONDS = 0.02  # One that has not grown for this long is passed over.
# Between two looks. Idle sandboxes are measured less often, unless the room shrinks.
_SHORTEST_PAUSE, _SHORTEST_IDLE_PAUSE, _LONGEST_PAUSE = 0.004, 0.025, 0.5
_FULL_LOOK_SECONDS = 1
_RELEASE_SECONDS, _RELEASE_POLL_SECONDS = 5, 0.005


def _share(whole: int, parts: int, least: int, most: int) -> int:
    return min(max(whole // parts, least), most)


@dataclass(eq=False)
class Account:
    """One sandbox's."""

    sandbox: Sandbox
    stop_growth: Callable[[], Awaitable[None]]
    is_claimed: bool = False
    is_closing: bool = False
    used: int = 0
    growth: float = 0  # Of late.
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
    def is_active(self) -> bool:
        return self._is_busy or self._has_just_rested or self.growth > _LEAST_GROWTH

    @property
    def is_growing(self) -> bool:
        return self.is_claimed and not self.is_closing and self._measured_at - self._grew_at < _STILL_SECONDS

    def measure(self) -> None:
        with ignoring((OSError, ValueError), _log, "measuring a sandbox, which may have gone"):
            is_settled, self._has_just_rested = self._has_just_rested and not self._is_busy, False
            used = self.sandbox.memory_used()
            now = time.monotonic()
            fading = 0.5 ** ((now - self._measured_at) / _GROWTH_HALF_LIFE_SECONDS)
            self.growth = 0 if is_settled else max(0, self.growth * fading + used - self.used)
            self._used_then = min(self._used_then, used)
            if used > self._used_then + _LEAST_GROWTH:
                self._grew_at, self._used_then = now, used
            self.used = used
            self._measured_at = now


class MemoryBudget:
    """The room is the least of what `total` leaves, what the machine does, and what each enclosing cgroup does.

    As it shrinks, spares are dropped and idle sessions parked. Then new work is refused. Within the last
    margin, a sandbox is stopped once it has lately grown by more than is left, so that a small cell can still clean up.
    """

    def __init__(self, total: int | None) -> None:
        self.drop_spares: Callable[[], None] = lambda: None
        self.parkers: list[Callable[[], Awaitable[bool]]] = []  # Each parks one idle session, if it has any.
        self._total = total
        self._limits = hierarchy.enclosing_limits()
        self._ceiling = min([hierarchy.physical_memory(), *self._limits.values()])
        self._reserve = _share(self._ceiling, 20, 24 * MIB, 256 * MIB)  # For the host itself.
        self._margin = _share(min(self._ceiling, total or self._ceiling), 12, 32 * MIB, 512 * MIB)
        self._accounts: dict[Sandbox, Account] = {}
        self._used = 0
        self._room = self._room_beside([])
        self._last_full_look = (0.0, self._room)  # Its time, and the room then.
        self._looking = asyncio.Lock()
        self._making_room = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._watching: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        """What the sandboxes can have in all, as things stand."""
        return self._total or max(0, self._used + self._room)

    @property
    def is_tight(self) -> bool:
        return self._room < 2 * self._margin

    def open_account(self, sandbox: Sandbox) -> Account:
        self._accounts[sandbox] = Account(sandbox, sandbox.kill_processes)
        if self._watching is None or self._watching.done():
            self._watching = self._tasks.start(self._watch())
        return self._accounts[sandbox]

    def account_of(self, sandbox: Sandbox) -> Account:
        return self._accounts[sandbox]

    def close_account(self, sandbox: Sandbox) -> None:
        del self._accounts[sandbox]

    def room_for_host(self) -> int:
        """What this process can take before Linux would have to kill something."""
        return self._left_by_system([]) - self._reserve // 2

    def _left_by_system(self, accounts: list[Account]) -> int:
        rooms = [hierarchy.available_memory()]
        for cgroup, limit in self._limits.items():
            # A container lies elsewhere, and is held to the host's limit all the same.
            elsewhere = sum(account.used for account in accounts if not _is_within(account.sandbox.cgroup, cgroup))
            rooms.append(limit - hierarchy.memory_held(cgroup) - elsewhere)
        return min(rooms)

    def _room_beside(self, accounts: list[Account]) -> int:
        self._used = sum(account.used for account in accounts)
        room = self._left_by_system(accounts) - self._reserve
        return min(room, self._total - self._used) if self._total else room

    def _measure(self, accounts: list[Account], *, all_of_them: bool) -> int:
        """This blocks."""
        active = {account for account in accounts if account.is_active}
        for account in active:
            account.measure()
        room = self._room_beside(accounts)
        looked_at, room_then = self._last_full_look
        is_due = time.monotonic() - looked_at > _FULL_LOOK_SECONDS + len(accounts) / 200
        has_shrunk = room < min(2 * self._margin, room_then - self._margin // 8)
        if all_of_them or is_due or has_shrunk:
            for account in accounts:
                if account not in active:
                    account.measure()
            room = self._room_beside(accounts)
            self._last_full_look = (time.monotonic(), room)
        return room

    async def _look(self, *, all_of_them: bool = False) -> None:
        async with self._looking:
            accounts = list(self._accounts.values())
            with ignoring(OSError, _log, "measuring the memory"):
                self._room = await in_thread(lambda: self._measure(accounts, all_of_them=all_of_them))

    async def _watch(self) -> None:
        while self._accounts:
            await self._look()
            if self.is_tight:
                self.drop_spares()
                self._stop_the_grower()
                if self.parkers and not self._making_room.locked():
                    self._tasks.start(self._make_room(2 * self._margin))
            is_any_active = any(account.is_active for account in self._accounts.values())
            safe_seconds = (self._room - self._margin / 2) / (_GROWTH_A_CPU * machine_cpus())
            shortest = _SHORTEST_PAUSE if is_any_active else _SHORTEST_IDLE_PAUSE
            await asyncio.sleep(min(max(safe_seconds, shortest), _LONGEST_PAUSE))

    def _stop_the_grower(self) -> None:
        candidates = [account for account in self._accounts.values() if account.is_growing]
        grower = max(candidates, key=lambda account: account.growth, default=None)
        if grower and self._room < self._margin and grower.growth > max(self._room, _LEAST_GROWTH):
            _log.info("Limit reached: total_memory is used up, and sandbox %s is growing", grower.sandbox.id)
            # The others were growing into the same room, and are judged by what they do from now on.
            for account in candidates:
                account.growth = 0
            self._tasks.start(_awaited(grower.stop_growth()))

    async def prepare_for_cell(self, memory_limit: int) -> None:
        """A cell can grow faster than a session can be parked, so room is made ahead of it."""
        wanted = self._margin + min(memory_limit, self.size // 2)
        if self.parkers and self._room < wanted:
            await self._make_room(wanted)

    async def admit(self, more_bytes: int = 0, *, sandboxes: int = 1) -> None:
        """Before a sandbox is claimed, or the host puts something in one."""
        more_bytes += sandboxes * _NEW_SANDBOX_BYTES
        wanted = self._margin + more_bytes
        # What was measured a moment ago will do for a little. Nothing is measured while there is no sandbox.
        if self._room < wanted or more_bytes > self._margin or not self._accounts:
            await self._make_room(wanted)
        if self._room < wanted:
            _log.info("Limit reached: total_memory leaves %d bytes", self._room)
            raise CapacityError(
                f"There is no memory for this: the sandboxes hold {size_text(self._used)} of the "
                f"{size_text(self.size)} that they can have. Nothing ran. Close a session, or raise total_memory."
            )
        self._room -= more_bytes

    async def _make_room(self, wanted: int) -> None:
        async with self._making_room:
            await self._look(all_of_them=True)
            if self._room < min(wanted, 2 * self._margin):
                self.drop_spares()
            while self._room < wanted and (self._closing() or await self._park_one()):
                if not await self._wait_for_release():
                    return
                await self._look(all_of_them=True)

    async def _park_one(self) -> bool:
        for _ in self.parkers:
            self.parkers.append(self.parkers.pop(0))  # Tenants take turns.
            if await self.parkers[-1]():
                return True
        return False

    def _closing(self) -> set[Sandbox]:
        return {sandbox for sandbox, account in self._accounts.items() if account.is_closing}

    async def _wait_for_release(self) -> bool:
        closing = self._closing()
        for _ in range(math.ceil(_RELEASE_SECONDS / _RELEASE_POLL_SECONDS)):
            if not closing & self._accounts.keys():
                return True
            await asyncio.sleep(_RELEASE_POLL_SECONDS)
        return False

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()


def _is_within(cgroup: Path | None, enclosing: Path) -> bool:
    return cgroup is None or cgroup.is_relative_to(enclosing)


async def _awaited(work: Awaitable[None]) -> None:
    await work
