"""One budget of memory for all of an interpreter's sandboxes, on any runtime, with or without cgroups."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from kernelexec.common import headroom, host_memory
from kernelexec.common.sizes import GIB, MIB, machine_cpus, size_text
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import CapacityError
from kernelexec.sandbox.limits.accounts import LEAST_GROWTH, Account
from kernelexec.sandbox.limits.ledger import Ledger
from kernelexec.sandbox.protocol import Sandbox

_log = logging.getLogger(__name__)
_NEW_SANDBOX_BYTES = 24 * MIB
_GROWTH_A_CPU = 4 * GIB  # Bytes a second, at the very most.
_FREEING_SECONDS = 0.05  # After a kill, for its memory to come back.
# Between two looks. Idle sandboxes are measured less often, unless the room shrinks.
_SHORTEST_PAUSE, _SHORTEST_IDLE_PAUSE, _LONGEST_PAUSE = 0.004, 0.025, 0.5
_FULL_LOOK_SECONDS = 1
_RELEASE_SECONDS, _RELEASE_POLL_SECONDS = 5, 0.005


class MemoryBudget:
    """The room is the least of what `total` leaves, what the machine does, and what each enclosing cgroup does.

    As it shrinks, spares are dropped and idle sessions parked. Then new work is refused. Within the last
    margin, a sandbox is stopped once it has lately grown by more than is left, so that a small cell can still clean up.
    Near its end, so is the one that has crept up the most.
    """

    def __init__(self, total: int | None, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self.drop_spares: Callable[[], None] = lambda: None
        self.parkers: list[Callable[[], Awaitable[bool]]] = []  # Each parks one idle session, if it has any.
        self._total = total
        self._limits = host_memory.enclosing_limits()
        self._reserve = headroom.host_reserve()
        self._accounts: dict[Sandbox, Account] = {}
        self._used = 0
        self._victim: Account | None = None  # While it is being stopped.
        self._room = host_memory.ceiling(self._limits)
        with ignoring(OSError, _log, "measuring the memory of a machine that only drives a cluster"):
            self._room = self._room_beside([])
        self._last_full_look = (0.0, self._room)  # Its time, and the room then.
        self._looking = asyncio.Lock()
        self._making_room = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._watching: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        """What the sandboxes can have in all, as things stand."""
        return max(0, self._used + self._room)

    @property
    def _margin(self) -> int:
        return min(max(self.size // 12, 32 * MIB), 512 * MIB)

    @property
    def is_tight(self) -> bool:
        return self._room < 2 * self._margin

    @property
    def is_any_in_use(self) -> bool:
        return any(account.is_in_use for account in self._accounts.values())

    def open_account(self, sandbox: Sandbox) -> Account:
        self._accounts[sandbox] = Account(sandbox, sandbox.kill_processes)
        if self._watching is None or self._watching.done():
            self._watching = self._tasks.start(self._watch())
        return self._accounts[sandbox]

    def account_of(self, sandbox: Sandbox) -> Account:
        return self._accounts[sandbox]

    def close_account(self, sandbox: Sandbox) -> None:
        del self._accounts[sandbox]
        if not self._accounts:  # Nothing is measured from now on.
            self.ledger.total_with(0)

    def _left_by_system(self, accounts: list[Account]) -> int:
        limits = {}
        for cgroup, limit in self._limits.items():
            # A container lies elsewhere, and is held to the host's limit all the same.
            elsewhere = sum(account.used for account in accounts if not _is_within(account.sandbox.cgroup, cgroup))
            limits[cgroup] = limit - elsewhere
        return host_memory.memory_left(limits)

    def _room_beside(self, accounts: list[Account]) -> int:
        self._used = self.ledger.total_with(sum(account.used for account in accounts))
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
            if self._room >= self._margin:
                for account in accounts:
                    account.used_in_good_times = account.used
            else:
                self._stop_the_grower()

    async def _watch(self) -> None:
        while self._accounts:
            await self._look()
            if self.is_tight:
                self.drop_spares()
                if self.parkers and not self._making_room.locked():
                    self._tasks.start(self._make_room(2 * self._margin))
            safe_seconds = (self._room - self._margin / 2) / (_GROWTH_A_CPU * machine_cpus())
            is_any_active = any(account.is_active for account in self._accounts.values())
            shortest = _SHORTEST_PAUSE if is_any_active else _SHORTEST_IDLE_PAUSE
            await asyncio.sleep(min(max(safe_seconds, shortest), _LONGEST_PAUSE))

    def _stop_the_grower(self) -> None:
        others = [account for account in self._accounts.values() if account is not self._victim]
        room = self._room + (self._victim.used if self._victim else 0)
        growing = [account for account in others if account.is_growing and account.growth > max(room, LEAST_GROWTH)]
        victim = max(growing, key=lambda account: account.growth, default=None)
        if victim is None and room < self._margin // 4:
            creeping = [account for account in others if account.excess > self._margin // 4]
            victim = max(creeping, key=lambda account: account.excess, default=None)
        if victim and room < self._margin:
            _log.info("Limit reached: total_memory is used up, and sandbox %s is growing", victim.sandbox.id)
            for account in others:  # They were growing into the same room, and are judged by what they do from now on.
                account.growth = 0
            self._victim = victim
            self._tasks.start(self._stop(victim))

    async def _stop(self, victim: Account) -> None:
        try:
            await victim.stop_growth()
            await asyncio.sleep(_FREEING_SECONDS)
        finally:
            victim.growth = 0
            victim.used_in_good_times = victim.used
            self._victim = None if self._victim is victim else self._victim

    async def prepare_for_cell(self, more_bytes: int) -> None:
        """A cell can grow faster than a session can be parked, so room is made ahead of it."""
        wanted = self._margin + more_bytes
        if self.parkers and self._room < wanted:
            await self._make_room(wanted)
        elif self.is_tight:  # Many short cells could slip between two looks.
            await self._look()
        if self._room < -self._margin // 2 and self._used > self._margin:
            raise self._refusal()

    def room_to_grow(self, memory_limit: int, used: int = 0) -> int:
        return max(0, min(memory_limit, self.size // 2) - used)

    @contextlib.asynccontextmanager
    async def admitting(self, more_bytes: int = 0, *, sandboxes: int = 1) -> AsyncIterator[None]:
        """Held while a sandbox is claimed, or the host puts something in one."""
        more_bytes += sandboxes * _NEW_SANDBOX_BYTES

        def wanted() -> int:
            return self._margin + self.ledger.reserved() + more_bytes

        # What was measured a moment ago will do for a little. Nothing is measured while there is no sandbox.
        if self._room < wanted() or more_bytes > self._margin or not self._accounts:
            await self._make_room(wanted())
        if self._room < wanted():
            raise self._refusal()
        self.ledger.reserve(more_bytes)
        try:
            yield
        finally:
            self.ledger.reserve(-more_bytes)
            if more_bytes > sandboxes * _NEW_SANDBOX_BYTES:  # Until the next look has seen it.
                self._room -= more_bytes
                self._used += more_bytes

    def _refusal(self) -> CapacityError:
        _log.info("Limit reached: total_memory leaves %d bytes", self._room)
        is_by_setting = self._total is not None and self.size >= self._total
        limit = (
            "total_memory gives them" if is_by_setting else "the machine or the host's cgroup leaves as total_memory"
        )
        return CapacityError(
            f"There is no memory for this: the sandboxes hold {size_text(self._used)} of the {size_text(self.size)} "
            f"that {limit}. Nothing ran. Try again later, or close a session."
        )

    async def _make_room(self, wanted: int) -> None:
        async with self._making_room:
            await self._look(all_of_them=True)
            if self._room < min(wanted, 2 * self._margin):
                self.drop_spares()
            while self._room < wanted and (self._closing() or await self._park_one()):
                if not await self._wait_for_release():
                    return
                await self._look(all_of_them=True)

    async def park_and_wait(self) -> bool:
        """Return whether a session was parked, and its memory has come back."""
        async with self._making_room:
            return await self._park_one() and await self._wait_for_release()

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
