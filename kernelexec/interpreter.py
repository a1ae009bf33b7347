"""The public interface, awaited. blocking.py makes the blocking one out of it."""

from __future__ import annotations

import asyncio
import functools
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from typing import Any, Self

from .config import Settings, load_settings, machine_cpus
from .contract import Backend, Listener, Offer, Setup
from .delivery import Caller, Job, OnOutput, close_with
from .errors import ClosedError, InputError, SandboxError
from .inputs import Files, check_code, check_files
from .result import Result
from .sandbox.diagnosis import unsupported_system
from .session import AsyncSession, with_inputs
from .tools import Hook, Toolbox, Tools


def _local(settings: Settings) -> Backend:
    if reason := unsupported_system():
        raise SandboxError(f"Cannot create a sandbox: {reason}")
    from .local.backend import LocalBackend

    return LocalBackend(settings)


class AsyncInterpreter:
    """Runs cells, each in a fresh kernel and sandbox. Keywords are settings: see docs/settings.md."""

    def __init__(self, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._attach(functools.partial(_local, load_settings(config, **settings)))

    @classmethod
    def over(cls, make_backend: Callable[[], Backend]) -> Self:
        self = cls.__new__(cls)
        self._attach(make_backend)
        return self

    def _attach(self, make_backend: Callable[[], Backend]) -> None:
        self.caller = Caller()
        self._make_backend = make_backend
        self._backends = {os.getpid(): make_backend()}
        self._closed = False
        close_with(self, self._backend.close)

    @property
    def _backend(self) -> Backend:
        if self._closed:
            raise ClosedError("The interpreter is closed.")
        # A forked child leaves its parent's sandboxes alone, and starts its own.
        return self._backends.get(os.getpid()) or self._backends.setdefault(os.getpid(), self._make_backend())

    def _setup(
        self, files: Files | None, tools: Tools | None, hook: Hook | None, changes: Mapping[str, Any]
    ) -> Setup:
        given = {name: value for name, value in changes.items() if value is not None}
        return Setup(given, check_files(files), Toolbox(tools, hook) if tools else None)

    def _call(self, code: Any, setup: Setup) -> Callable[[Listener | None], Coroutine[Any, Any, Result]]:
        code, backend = check_code(code), self._backend
        self.caller.lend_loop(setup)

        async def call(listener: Listener | None) -> Result:
            result, inputs = await with_inputs(backend.call(code, setup, listener), setup.files)
            result.code, result.inputs = code, inputs
            return result

        return call

    async def run(
        self,
        /,
        code: str,
        *,
        language: str | None = None,
        timeout: float | None = None,
        files: Files | None = None,
        tools: Tools | None = None,
        on_tool_call: Hook | None = None,
        on_output: OnOutput | None = None,
        **settings: Any,
    ) -> Result:
        """Run one cell in a new sandbox. Further keywords change settings for this call alone."""
        setup = self._setup(
            files, tools, on_tool_call, {"language": language, "timeout": timeout, **settings}
        )
        return await self.caller.stream(self._call(code, setup), on_output)

    async def map(self, cells: Iterable[str | Mapping[str, Any]], **options: Any) -> AsyncIterator[Result]:
        """Run many cells side by side, and yield their results in order.

        A cell is code, or a mapping of `code` and any keywords of `run` but `on_output`.
        """
        if isinstance(cells, str):
            raise InputError("map takes a list of cells. Use run for one.")
        pool = (await self.offer()).settings.concurrency or 1
        # The backend may be a larger machine than this one, and its pool says so.
        slots = asyncio.Semaphore(min(pool, max(2 * machine_cpus(), pool // 2)))
        jobs: deque[Job[Result]] = deque()

        async def in_turn(call: Callable[[None], Coroutine[Any, Any, Result]]) -> Result:
            async with slots:
                return await call(None)

        try:
            for cell in cells:
                given: dict[str, Any] = options | (
                    dict(cell) if isinstance(cell, Mapping) else {"code": cell}
                )
                code, files, tools, hook = (
                    given.pop(key, None) for key in ("code", "files", "tools", "on_tool_call")
                )
                setup = self._setup(files, tools, hook, given)
                jobs.append(Job(in_turn(self._call(code, setup))))
                if len(jobs) >= 4 * pool:  # Ahead of the reader, so that one slow cell leaves no core idle.
                    yield await self.caller.wait(jobs.popleft())
            while jobs:
                yield await self.caller.wait(jobs.popleft())
        finally:
            for job in jobs:
                job.cancel()

    def session(
        self,
        *,
        files: Files | None = None,
        tools: Tools | None = None,
        on_tool_call: Hook | None = None,
        **settings: Any,
    ) -> AsyncSession:
        """A sandbox that keeps its state between cells. It opens on entering `with`, or on first use."""
        setup = self._setup(files, tools, on_tool_call, settings)
        self._backend.check(setup)
        return AsyncSession(self._backend, setup, self.caller, keep_alive=self)

    async def warm(self, /, code: str = "", **settings: Any) -> None:
        """Build the image if need be, and wait until spares for cells like `code` are ready."""
        await self.caller.do(self._backend.warm(check_code(code), self._setup(None, None, None, settings)))

    async def offer(self, /, *, tools: Tools | None = None, **settings: Any) -> Offer:
        """The settings, languages, packages and tools that a call would get."""
        return await self.caller.do(self._backend.offer(self._setup(None, tools, None, settings)))

    def offer_now(self, *, tools: Tools | None = None, **settings: Any) -> Offer:
        """`offer`, for code that cannot await. It starts no sandbox, so it blocks only briefly."""
        return Job(self._backend.offer(self._setup(None, tools, None, settings))).future.result()

    async def close(self) -> None:
        """Kill every sandbox, and return once nothing of them is left."""
        if not self._closed:
            backend, self._closed = self._backend, True
            await self.caller.do(backend.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
