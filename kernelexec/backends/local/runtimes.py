"""The runtimes that an interpreter has started: one for each image and set of mounts."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Hashable

from kernelexec.backends.local.container_spares import ContainerSparePool
from kernelexec.backends.local.factory import SandboxFactory
from kernelexec.backends.local.spares import SparePool
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.config import Settings
from kernelexec.config.scope import Layer
from kernelexec.config.settings import key_of
from kernelexec.errors import ClosedError, SandboxError
from kernelexec.sandbox.choice import start_runtime
from kernelexec.sandbox.limits.budget import MemoryBudget

_log = logging.getLogger(__name__)
_RUNTIMES_KEPT = 4
_START_WAIT_SECONDS = 1


class Runtimes:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._retired: list[asyncio.Task[SparePool]] = []  # Their sessions may still have files to give.
        self._starts: dict[Hashable, asyncio.Task[SparePool]] = {}  # The least recently used first.
        self._stopping = BackgroundTasks()
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def pool_for(self, settings: Settings) -> AsyncIterator[SparePool]:
        """The spares of the runtime that `settings` need, which is started if need be."""
        self._check_open()
        start = self._find_or_start(settings)
        pool = start.result() if start.done() else await asyncio.shield(start)
        pool.factory.check_language(settings.language)
        pool.users += 1
        try:
            self._stop_surplus()
            yield pool
        except SandboxError:
            self._check_open()  # Closing fails the sandboxes that are being made.
            raise
        finally:
            pool.users -= 1

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("The interpreter is closed.") from None

    def _find_or_start(self, settings: Settings) -> asyncio.Task[SparePool]:
        key = key_of(settings, Layer.RUNTIME)
        start = self._starts.pop(key, None)
        if start and start.done() and (start.exception() or not start.result().factory.runtime.is_alive):
            _log.info("Retrying: the runtime had failed or died, and is started again")
            self._stopping.start(_stop(start))
            start = None
        elif start and start.done() and start.result().factory.has_lost_its_files:
            _log.warning("The image's files have been deleted, so it is built again")
            start.result().stop_refilling()
            self._retired.append(start)
            start = None
        self._starts[key] = start or asyncio.create_task(_start(settings, self._budget))
        return self._starts[key]

    def trouble(self, settings: Settings) -> str | None:
        """Why no cell with these settings could run now. Asking sets the repair going."""
        start = self._starts.get(key_of(settings, Layer.RUNTIME))
        if start is None or self._is_closed:
            return None
        if start.done() and start.exception():
            self._find_or_start(settings)
            return "the runtime could not be started"
        return None if self._find_or_start(settings).done() else "the runtime is starting, or its image is being built"

    def drop_spares(self) -> None:
        for start in self._starts.values():
            if start.done() and not start.exception():
                start.result().drop_spares()

    def _stop_surplus(self) -> None:
        for start in [start for start in self._retired if not start.result().users]:
            self._retired.remove(start)
            self._stopping.start(_stop(start))
        for key, start in list(self._starts.items())[:-_RUNTIMES_KEPT]:
            if start.done() and (start.exception() or not start.result().users):
                self._stopping.start(_stop(self._starts.pop(key)))

    def refuse_new_work(self) -> None:
        self._is_closed = True

    async def close(self) -> None:
        unfinished = [start for start in self._starts.values() if not start.done()]
        if unfinished:
            await asyncio.wait(unfinished, timeout=_START_WAIT_SECONDS)
        for start in (*self._retired, *self._starts.values()):
            if start.done():
                self._stopping.start(_stop(start))
            else:
                start.cancel()  # A build goes on in its thread, and is there for the next caller.
        self._starts.clear()
        await self._stopping.wait()


async def _start(settings: Settings, budget: MemoryBudget) -> SparePool:
    factory = SandboxFactory(await start_runtime(settings), settings.workdir, budget)
    pool_class = SparePool if factory.runtime.forks else ContainerSparePool
    return pool_class(factory, settings.spares)


async def _stop(start: asyncio.Task[SparePool]) -> None:
    with ignoring(Exception, _log, "stopping a runtime"):
        pool = await start
        await pool.close()
