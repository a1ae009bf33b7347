"""Sandboxes with a kernel in them, made ahead of need. Each is handed out once."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from ..config import Settings
from ..errors import SandboxError
from ..execution.kernel import Kernel
from ..sandbox.runtime import Limits, Sandbox, Template
from . import preloads
from .site import Site, start_variables

_KINDS_KEPT = 10


@dataclass
class Spare:
    sandbox: Sandbox
    kernel: Kernel

    @property
    def alive(self) -> bool:
        return self.sandbox.alive and self.kernel.exit_code is None


class Spares:
    def __init__(self, site: Site, count: int) -> None:
        self.site = site
        self._count = count
        self._kinds: dict[Hashable, deque[asyncio.Task[Spare]]] = {}  # The least recently used first.
        self._chores: set[asyncio.Task[None]] = set()

    def template(self, settings: Settings, code: str) -> Template:
        if not (self._count and self.site.runtime.forks):
            return Template(settings.language, ())
        return preloads.template_for(settings.language, code)

    def ready_template(self, settings: Settings, code: str) -> Template:
        """Importing what one cell needs is quicker than waiting for a large template to start."""
        wanted = self.template(settings, code)
        if self._count and not self.site.runtime.is_warm(wanted):
            self._refill(wanted, settings)
            return preloads.light(settings.language)
        return wanted

    def _queue(self, template: Template, settings: Settings) -> deque[asyncio.Task[Spare]]:
        kind = (template, settings.packages, Limits.of(settings), *start_variables(settings).items())
        queue = self._kinds[kind] = self._kinds.pop(kind, deque())
        if len(self._kinds) > _KINDS_KEPT:
            for task in self._kinds.pop(next(iter(self._kinds))):
                self.later(_discard(task))
        return queue

    def _refill(self, template: Template, settings: Settings) -> deque[asyncio.Task[Spare]]:
        queue = self._queue(template, settings)
        while len(queue) < self._count:
            queue.append(asyncio.create_task(self._make(template, settings)))
        return queue

    async def _make(self, template: Template, settings: Settings) -> Spare:
        sandbox = await self.site.create(settings)
        try:
            return Spare(sandbox, await self.site.start_kernel(sandbox, template, settings))
        except BaseException:
            self.later(sandbox.close())
            raise

    async def warm(self, settings: Settings, code: str) -> None:
        await self.site.packages(settings)
        template = self.template(settings, code)
        for is_last_try in (False, False, True):
            queue = self._refill(template, settings)
            if tasks := list(queue):
                await asyncio.wait(tasks)
            failed = [task for task in tasks if task.exception() or not task.result().alive]
            if not failed:
                return
            for task in failed:
                if task in queue:
                    queue.remove(task)
                    self.later(_discard(task))
            if is_last_try or not self.site.runtime.alive:
                raise failed[0].exception() or SandboxError(
                    "Cannot create a sandbox: it was killed as it started."
                )

    async def take(self, settings: Settings, code: str) -> Spare:
        await self.site.packages(settings)  # Before any spare is begun, so that a failure is met once.
        template = self.ready_template(settings, code)
        queue = self._queue(template, settings)
        while queue:
            task = queue.popleft()
            # With another in hand, this cell first gets the CPUs to itself for a moment.
            pause = 0.02 if queue and queue[0].done() else 0
            asyncio.get_running_loop().call_later(pause, self._refill, template, settings)
            with contextlib.suppress(SandboxError):  # Made under other conditions, so worth another try.
                if (spare := await self._claim(task)).alive:
                    return spare
            self.later(_discard(task))
            if not self.site.runtime.alive:
                break
            queue = deque() if task.exception() else queue
        spare = await self._claim(asyncio.create_task(self._make(template, settings)))
        self._refill(template, settings)
        return spare

    async def _claim(self, task: asyncio.Task[Spare]) -> Spare:
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.later(_discard(task))
            raise

    def later(self, chore: Coroutine[Any, Any, None]) -> None:
        """Clean up behind the caller's back. `close` waits for it."""
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        self._count = 0
        for queue in self._kinds.values():
            while queue:
                self.later(_discard(queue.pop()))
        await self.site.runtime.stop()
        while self._chores:
            await asyncio.wait(self._chores)
        await self.site.runtime.close()
        self.site.image.in_use.close()


async def _discard(task: asyncio.Task[Spare]) -> None:
    # Left to finish instead of cancelled, as a sandbox that is half made is hard to get hold of.
    with contextlib.suppress(Exception):
        spare = await task
        spare.kernel.close()
        await spare.sandbox.close()
