"""Spares where there are no templates, so that each pays for its own preloading.

That takes longer than a cell's own imports would. So it is done only in a lull, and no call waits for it.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Hashable

from kernelexec.backends.local import templates
from kernelexec.backends.local.factory import SandboxFactory
from kernelexec.backends.local.spares import Spare, SparePool, is_usable, kind_of
from kernelexec.common.sizes import GIB
from kernelexec.common.tasks import detached_task
from kernelexec.config import Settings
from kernelexec.sandbox.protocol import Template

_LULL_SECONDS, _POLL_SECONDS = 0.5, 0.1
_LEAST_MEMORY = 2 * GIB  # What is preloaded counts against the sandbox's own limit.


class ContainerSparePool(SparePool):
    def __init__(self, factory: SandboxFactory, count: int) -> None:
        super().__init__(factory, count)
        self._wanted: dict[Hashable, tuple[Template, Settings]] = {}  # The most recently wanted last.
        self._waiting_calls = 0
        self._preloading: asyncio.Task[None] | None = None

    def _usable(self, wanted: Template, settings: Settings) -> Template:
        is_worth_it = templates.gains_by_preloading(wanted) and settings.memory >= _LEAST_MEMORY
        return super()._usable(wanted, settings) if is_worth_it else templates.bare(wanted.language)

    async def take(self, wanted: Template, settings: Settings) -> Spare:
        self._waiting_calls += 1
        try:
            return self._take_preloaded(self._usable(wanted, settings), settings) or await super().take(
                wanted, settings
            )
        finally:
            self._waiting_calls -= 1

    def _take_preloaded(self, template: Template, settings: Settings) -> Spare | None:
        if not template.is_warmed_up:
            return None
        kind = kind_of(template, settings)
        self._wanted.pop(kind, None)
        self._wanted[kind] = (template, settings)
        if len(self._wanted) > 1 + self._count:  # A rush of many kinds says little of what comes next.
            del self._wanted[next(iter(self._wanted))]
        if self._preloading is None or self._preloading.done():
            self._preloading = detached_task(self._preload_in_lulls())
        queue = self._queue(template, settings)
        while queue and queue[0].done():
            task = queue.popleft()
            if is_usable(task):
                return task.result()
            self._discard(task)
        return None

    async def _preload_in_lulls(self) -> None:
        """One at a time, which leaves CPUs for a call that comes meanwhile."""
        while self._wanted:
            await self._lull()
            kind, (template, settings) = next(reversed(self._wanted.items()))
            queue = self._queue(template, settings)
            if len(queue) >= self._count or self.factory.budget.is_tight:
                del self._wanted[kind]
                continue
            self._is_behind = False
            making = detached_task(self._make(template, settings, is_ahead=True))
            queue.append(making)
            await asyncio.wait([making])

    async def _lull(self) -> None:
        quiet_since = time.monotonic()
        while time.monotonic() - quiet_since < _LULL_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            if self._waiting_calls or self.factory.budget.is_any_in_use:
                quiet_since = time.monotonic()

    def stop_refilling(self) -> None:
        if self._preloading:
            self._preloading.cancel()
        super().stop_refilling()
