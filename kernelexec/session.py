"""A session's public interface, awaited, with the history that its notebook is made from."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Generator
from pathlib import Path
from typing import Any, Self, TypeVar

from .contract import Backend, Listener, Offer, OpenSession, Setup, Uploads
from .delivery import Caller, Job, OnOutput, close_with
from .errors import ClosedError, InputError
from .export.history import History
from .inputs import Files, check_code, check_files, describe
from .names import check_name
from .result import Input, Result
from .threads import in_thread, off_loop

_T = TypeVar("_T")


async def with_inputs(work: Awaitable[_T], uploads: Uploads) -> tuple[_T, list[Input]]:
    """Hash the files beside the work, instead of before it."""
    if not uploads:
        return await work, []
    inputs = in_thread(describe, uploads)
    try:
        return await work, await inputs
    finally:
        inputs.cancel() or inputs.cancelled() or inputs.exception()


class _Link:
    """The backend's session, opened on first use. Used on the core loop only."""

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self.backend, self.setup = backend, setup
        self.history = History()
        self._session: OpenSession | None = None
        self._opening = asyncio.Lock()
        self._closed = False

    async def opened(self) -> OpenSession:
        async with self._opening:
            if self._closed:
                raise ClosedError("The session is closed.")
            if not self._session:
                self._session, inputs = await with_inputs(self.backend.open(self.setup), self.setup.files)
                self.history.add(*inputs)
                self.setup = Setup(self.setup.changes, {}, self.setup.toolbox)  # Let go of the files' bytes.
            return self._session

    async def close(self) -> None:
        async with self._opening:
            session, self._session, self._closed = self._session, None, True
        if session:
            await session.close()


class AsyncSession:
    """Python, R and Bash in one sandbox, keeping their state between cells."""

    def __init__(self, backend: Backend, setup: Setup, caller: Caller, keep_alive: object) -> None:
        self._link, self.caller, self._interpreter = _Link(backend, setup), caller, keep_alive
        self.uploaded = dict.fromkeys(setup.files)  # The names, in order.
        self._pid = os.getpid()
        close_with(self, self._link.close)

    def _prepare(self) -> _Link:
        if os.getpid() != self._pid:
            raise ClosedError("The session belongs to the process that opened it. Open another in this one.")
        self.caller.lend_loop(self._link.setup)
        return self._link

    async def _do(self, action: Callable[[OpenSession], Awaitable[_T]]) -> _T:
        link = self._prepare()

        async def work() -> _T:
            return await action(await link.opened())

        return await self.caller.do(work())

    async def open(self) -> None:
        await self.caller.do(self._prepare().opened())

    async def run(
        self,
        code: str,
        *,
        language: str | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run a cell. Cells that are sent at once run in order."""
        code, link = check_code(code), self._prepare()

        async def work(listener: Listener | None) -> Result:
            result = await (await link.opened()).run(
                code, {"language": language, "timeout": timeout}, listener
            )
            result.code, result.inputs = code, list(link.history.inputs)
            link.history.add(result)
            return result

        return await self.caller.stream(work, on_output)

    async def complete(
        self, code: str, cursor: int | None = None, *, language: str | None = None
    ) -> dict[str, Any]:
        """The kernel's completions, as the content of Jupyter's `complete_reply`."""
        code = check_code(code)
        if not 0 <= (cursor or 0) <= len(code):
            raise InputError(f"The cursor must be from 0 to {len(code)}, counted in characters.")
        return await self._do(
            lambda session: session.complete(code, len(code) if cursor is None else cursor, language)
        )

    async def upload(self, files: Files, content: bytes | str | os.PathLike[str] | None = None) -> None:
        """Put files in the workspace: as `files=` takes them, or one as a name and its content."""
        uploads = check_files(files if content is None else {check_name(files): content})

        async def put(session: OpenSession) -> None:
            self._link.history.add(*(await with_inputs(session.upload(uploads), uploads))[1])

        await self._do(put)
        self.uploaded |= dict.fromkeys(uploads)

    async def download(self, name: str) -> bytes:
        name = check_name(name)
        return await self._do(lambda session: session.download(name))

    async def list_files(self) -> dict[str, int]:
        """The workspace's files, with their sizes."""
        return await self._do(lambda session: session.list_files())

    async def interrupt(self) -> None:
        """Stop the running cell, as its deadline would."""
        await self._do(lambda session: session.interrupt())

    async def reset(self) -> None:
        """Kill every process, and forget every variable. The files stay."""
        await self._do(lambda session: session.reset())
        self._link.history.add_reset()

    async def offer(self) -> Offer:
        """The settings, languages, packages and tools that this session has."""
        return await self.caller.do(self._link.backend.offer(self._link.setup))

    def offer_now(self) -> Offer:
        """`offer`, for code that cannot await. It starts no sandbox, so it blocks only briefly."""
        return Job(self._link.backend.offer(self._link.setup)).future.result()

    def note(self, markdown: str) -> None:
        """Add a Markdown cell to the notebook, after the cells so far."""
        self._link.history.add(check_code(markdown))

    async def notebook(self) -> dict[str, Any]:
        from .export.notebook import build_notebook

        entries = self._link.history.entries()
        return await self.caller.do(off_loop(lambda: build_notebook(entries)))

    async def save_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the cells so far as a notebook. This works after `close` too."""
        from .export.notebook import write_notebook

        notebook = await self.notebook()
        return await self.caller.do(off_loop(lambda: write_notebook(notebook, path)))

    async def close(self) -> None:
        if os.getpid() == self._pid:
            await self.caller.do(self._link.close())

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()
