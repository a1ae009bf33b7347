"""Calls and sessions on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import TypeVar

from ..config import LANGUAGES, Settings
from ..contract import Listener, Offer, Setup
from ..errors import CapacityError, ClosedError, SandboxError
from ..images.spec import load_spec, package_names
from ..result import Result
from ..sandbox.choice import start_runtime
from . import uploads
from .capacity import Capacity
from .session import LocalSession, NeverRanError
from .site import Site
from .spares import Spares

_T = TypeVar("_T")
_SITES_KEPT = 4
_ATTEMPTS = 3


def _allow_more_descriptors() -> None:
    """Each sandbox takes about ten, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))


class LocalBackend:
    def __init__(self, settings: Settings) -> None:
        _allow_more_descriptors()
        self._settings = settings
        self._capacity = Capacity(settings)
        self._sites: dict[Hashable, asyncio.Task[Spares]] = {}  # The least recently used first.
        self._retired: set[asyncio.Task[None]] = set()
        self._claimed: set[LocalSession] = set()
        self._sessions: set[object] = set()
        self._closed = False

    def check(self, setup: Setup) -> None:
        self._checked(setup)

    def _checked(self, setup: Setup) -> Settings:
        settings = self._settings.replace(setup.changes)
        uploads.check_room(setup.files, settings)
        return settings

    async def offer(self, setup: Setup) -> Offer:
        # From the spec instead of the image, so that it need not wait for a build.
        settings = self._checked(setup)
        spec = load_spec(settings.image)
        packages = package_names(spec)
        languages = tuple(language for language in LANGUAGES if language != "r" or "rpy2" in packages)
        tools = tuple(tool.description for tool in setup.toolbox.tools.values()) if setup.toolbox else ()
        shown = settings.model_copy(update={"concurrency": self._capacity.size})
        return Offer(shown, languages, (*packages, *spec.pip, *settings.packages), tools)

    @contextlib.asynccontextmanager
    async def _spares(self, settings: Settings) -> AsyncIterator[Spares]:
        if self._closed:
            raise ClosedError("The interpreter is closed.")
        key = (settings.image, settings.runtime, settings.cgroups, *settings.mounts.items())
        task = self._sites.pop(key, None)
        if task and task.done() and (task.exception() or not task.result().site.runtime.alive):
            self._retire(task)
            task = None
        task = self._sites[key] = task or asyncio.create_task(self._start(settings))
        spares = task.result() if task.done() else await asyncio.shield(task)
        spares.site.check_language(settings.language)
        spares.site.users += 1
        try:
            for other, idle in list(self._sites.items())[:-_SITES_KEPT]:
                if idle.done() and (idle.exception() or not idle.result().site.users):
                    self._retire(self._sites.pop(other))
            yield spares
        except SandboxError:
            if self._closed:
                raise ClosedError("The interpreter is closed.") from None
            raise
        finally:
            spares.site.users -= 1

    async def _start(self, settings: Settings) -> Spares:
        return Spares(Site(await start_runtime(settings)), settings.spares)

    def _retire(self, task: asyncio.Task[Spares]) -> None:
        async def close() -> None:
            with contextlib.suppress(Exception):
                await (await task).close()

        self._retired.add(closing := asyncio.create_task(close()))
        closing.add_done_callback(self._retired.discard)

    async def warm(self, code: str, setup: Setup) -> None:
        settings = self._checked(setup)
        async with self._spares(settings) as spares:
            await spares.warm(settings, code)

    async def _claim(self, settings: Settings, setup: Setup, code: str) -> LocalSession:
        async with self._spares(settings) as spares:
            try:
                spare = await spares.take(settings, code)
            except SandboxError as error:  # Something of the runtime's may just have been killed.
                raise NeverRanError(str(error)) from None
            session = LocalSession(spare, spares, settings, setup.toolbox, self._capacity, self._release)
            self._claimed.add(session)
            spares.site.users += 1
        try:
            await session.begin(setup.files)
        except BaseException:
            await session.close()
            raise
        return session

    def _release(self, session: LocalSession) -> None:
        session.spares.site.users -= 1
        self._claimed.discard(session)
        self._sessions.discard(session)

    async def call(self, code: str, setup: Setup, listener: Listener | None) -> Result:
        settings = self._checked(setup)

        async def attempt() -> Result:
            session = await self._claim(settings, setup, code)
            try:
                return await session.run_cell(code, settings, listener, last=True)
            finally:
                await session.close()

        async with self._capacity.turn():
            return await _with_retries(attempt)

    async def open(self, setup: Setup) -> LocalSession:
        settings = self._checked(setup)
        if len(self._sessions) >= settings.max_sessions:
            raise CapacityError(
                f"{settings.max_sessions} sessions are open. Close one, or raise max_sessions."
            )
        self._sessions.add(place := object())
        try:
            # Most sessions come to use pandas, and have many cells to make up for a heavier fork.
            session = await _with_retries(lambda: self._claim(settings, setup, "pandas ggplot2"))
        finally:
            self._sessions.discard(place)
        self._sessions.add(session)
        return session

    async def close(self) -> None:
        self._closed = True
        for session in list(self._claimed):
            await session.close()
        building = [task for task in self._sites.values() if not task.done()]
        if building:
            await asyncio.wait(building, timeout=1)
        for task in self._sites.values():
            if not task.cancel():  # A build goes on in its thread, and is there for the next caller.
                self._retire(task)
        self._sites.clear()
        await asyncio.gather(*self._retired)


async def _with_retries(attempt: Callable[[], Awaitable[_T]]) -> _T:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(NeverRanError):
            return await attempt()
        await asyncio.sleep(0.02)
    try:
        return await attempt()
    except NeverRanError as error:
        raise SandboxError(str(error)) from None
