"""`AsyncSession`, with the history that its notebook is made from. blocking.py makes `Session` out of it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from kernelexec.api.history import History
from kernelexec.api.inputs import Files, check_files, while_describing
from kernelexec.api.portal import CoreTask, OnOutput, Portal, close_when_dropped
from kernelexec.api.records import complete_result
from kernelexec.backends.protocol import Backend, BackendSession, Offer, SandboxRequest
from kernelexec.backends.session_methods import SessionMethods
from kernelexec.common.names import check_name
from kernelexec.common.telemetry import span
from kernelexec.common.text import check_code
from kernelexec.common.threads import off_loop
from kernelexec.errors import ClosedError
from kernelexec.execution.source import Source
from kernelexec.export.entries import Note, Reset
from kernelexec.result import Listener, Result, cell_record


class _LazySession:
    """The backend's session, opened on first use. Its methods run on the core loop."""

    def __init__(self, backend: Backend, request: SandboxRequest) -> None:
        self.backend = backend
        self.request = request
        self.history = History()
        self._session: BackendSession | None = None
        self._opening = asyncio.Lock()
        self._is_closed = False

    async def opened(self) -> BackendSession:
        async with self._opening:
            if self._is_closed:
                raise ClosedError("The session is closed.")
            if not self._session:
                with span("session.open"):
                    self._session, inputs = await while_describing(self.backend.open(self.request), self.request.files)
                self.history.add_inputs(inputs)
                self.request = replace(self.request, files={})  # Let go of the files' bytes.
            return self._session

    async def close(self) -> None:
        async with self._opening:
            session = self._session
            self._session = None
            self._is_closed = True
        if session:
            await session.close()


class AsyncSession(SessionMethods):
    """Python, R and Bash in one sandbox. This is `Session`, with its methods awaited.

    `AsyncInterpreter.session` makes one. The languages share the workspace, and each keeps its own
    variables between cells. Once it is closed or lost, its methods raise `ClosedError`.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     async with kernelexec.AsyncInterpreter() as box, box.session() as session:
        ...         await session.run("n = 6")
        ...         return (await session.run("n * 7")).output
        >>> asyncio.run(main())
        '42\\n'
    """

    def __init__(self, backend: Backend, request: SandboxRequest, portal: Portal, interpreter: object) -> None:
        self.portal = portal
        self.uploaded = dict.fromkeys(request.files)  # The names of the files that it was given, in order.
        self._lazy = _LazySession(backend, request)
        self._interpreter = interpreter  # Which would close if it were dropped.
        self._pid = os.getpid()
        close_when_dropped(self, self._lazy.close)

    def _prepare(self) -> _LazySession:
        if os.getpid() != self._pid:
            raise ClosedError("The session belongs to the process that opened it. Open another in this one.")
        self.portal.lend_loop(self._lazy.request)
        return self._lazy

    async def _forward(self, method: str, **arguments: Any) -> Any:
        lazy = self._prepare()

        async def work() -> Any:
            session = await lazy.opened()
            value = await getattr(session, method)(**arguments)
            if method in ("reset", "finish"):
                lazy.history.add(Reset())
            return value

        return await self.portal.call(work())

    async def open(self) -> None:
        """Make the sandbox now, instead of on first use.

        Raises:
            CapacityError: `max_sessions` are open already.
        """
        await self.portal.call(self._prepare().opened())

    async def run(
        self,
        code: str,
        *,
        language: str | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        stdin: str | bytes | None = None,
        args: Sequence[str] | None = None,
        script: bool | None = None,
    ) -> Result:
        """Run a cell. Cells that are sent at once run in order. Cancelling this interrupts the cell.

        Args:
            code: The cell's text.
            language: `python`, `r` or `bash`. By default, the session's.
            timeout: The cell's wall time in seconds. By default, 90.
            on_output: Is given each `Chunk` as the cell runs, on the caller's thread or loop.
            stdin: The cell's standard input. By default it is empty.
            args: Its command-line arguments.
            script: Run it as its interpreter would: no last value, no magics, and any traceback on stderr.

        Returns:
            The result, whatever the cell did. Its attachments are the files that this cell made or changed.

        Raises:
            InputError: The code, the language or the timeout is refused.
            CapacityError: The pool and its queue are full, and nothing ran.
        """
        source = Source.checked(code, stdin, args, script)
        lazy = self._prepare()

        async def work(listener: Listener | None) -> Result:
            session = await lazy.opened()
            with span("session.run"):
                result = await session.run(source, {"language": language, "timeout": timeout}, listener)
            await complete_result(result, source, lazy.backend)
            result.inputs = list(lazy.history.inputs)
            lazy.history.add_cell(cell_record(result))
            return result

        return await self.portal.stream(work, on_output)

    async def upload(self, files: Files, content: bytes | str | os.PathLike[str] | None = None) -> None:
        """Put files in the workspace, once any running cell has ended. A file of the same name is replaced.

        Args:
            files: A mapping from names to bytes, text or a `Path`, or a list of paths. Or one file's name.
            content: That one file's content.

        Raises:
            InputError: A name is refused, a host file cannot be read, or there is no room.
        """
        uploads = check_files(files if content is None else {check_name(files): content})
        lazy = self._prepare()

        async def work() -> None:
            session = await lazy.opened()
            _, inputs = await while_describing(session.upload(uploads), uploads)
            lazy.history.add_inputs(inputs)

        await self.portal.call(work())
        self.uploaded |= dict.fromkeys(uploads)

    async def offer(self) -> Offer:
        """Return the settings, languages, packages and tools that this session has."""
        return await self.portal.call(self._lazy.backend.offer(self._lazy.request))

    def offer_now(self) -> Offer:
        """`offer`, for code that cannot await. It starts no sandbox, so it blocks only briefly."""
        return CoreTask(self._lazy.backend.offer(self._lazy.request)).future.result()

    def note(self, markdown: str) -> None:
        """Add a Markdown cell to the notebook, after the cells so far. This is never awaited."""
        self._lazy.history.add(Note(check_code(markdown)))

    async def notebook(self) -> dict[str, Any]:
        """Return the cells so far, with their outputs and input files, as an nbformat notebook."""
        from kernelexec.export.notebook import build_notebook  # nbformat is slow to import.

        entries = self._lazy.history.entries()
        return await self.portal.call(off_loop(lambda: build_notebook(entries)))

    async def save_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write `notebook()` to `path`, in place of any file there, and return the path. This works after `close` too.

        Raises:
            NotebookError: The file cannot be written.
        """
        from kernelexec.export.notebook import write_notebook

        notebook = await self.notebook()
        return await self.portal.call(off_loop(lambda: write_notebook(notebook, path)))

    async def close(self) -> None:
        """Kill the sandbox, with its variables and files. Closing twice does no harm."""
        if os.getpid() == self._pid:
            await self.portal.call(self._lazy.close())

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()
