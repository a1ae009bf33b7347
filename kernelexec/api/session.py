"""`AsyncSession`. blocking.py makes `Session` out of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from kernelexec.api.inputs import Files, check_files, checked_path
from kernelexec.api.keeping.base import RecordedSession
from kernelexec.api.lazy import LazySession
from kernelexec.api.portal import CoreTask, OnOutput, Portal, close_when_dropped
from kernelexec.backends.protocol import Offer
from kernelexec.backends.session_methods import SessionMethods
from kernelexec.common.names import check_name
from kernelexec.common.text import check_code
from kernelexec.common.threads import in_thread, off_loop
from kernelexec.errors import ClosedError, InputError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Lost, Result
from kernelexec.snapshots.reports import Snapshot

_T = TypeVar("_T")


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

    def __init__(self, lazy: LazySession, portal: Portal, interpreter: object) -> None:
        self.portal = portal
        self._lazy = lazy
        self._interpreter = interpreter  # Which would close if it were dropped.
        self._pid = os.getpid()
        close_when_dropped(self, lazy.let_go)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("The session belongs to the process that opened it. Open or attach one in this process.")

    def _prepare(self) -> LazySession:
        self._check_process()
        self.portal.lend_loop(self._lazy.request)
        return self._lazy

    async def _use(self, work: Callable[[RecordedSession], Awaitable[_T]]) -> _T:
        return await self.portal.call(self._prepare().use(work))

    async def _forward(self, method: str, **arguments: Any) -> Any:
        return await self._use(lambda session: session.forward(method, **arguments))

    @property
    def id(self) -> str:
        """What `attach` finds this session by. Whoever has it can use the session. Reading it opens the session."""
        self._check_process()
        session = self._lazy.session or CoreTask(self._lazy.opened()).future.result()
        session.is_named = True
        return session.id

    @property
    def lost(self) -> list[Lost]:
        """What did not come along when this was resumed, forked or last revived. Reading it wakes the session."""
        self._check_process()
        return CoreTask(self._lazy.lost()).future.result()

    @property
    def uploaded(self) -> list[str]:
        """The names of the files that the session has been given, in order."""
        return list(self._lazy.session.uploaded if self._lazy.session else self._lazy.request.files)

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
        return await run_in_session(self, source, {"language": language, "timeout": timeout}, on_output)

    async def upload(self, files: Files, content: bytes | str | os.PathLike[str] | None = None) -> None:
        """Put files in the workspace, even while a cell runs. Each appears whole, in place of any of its name.

        Args:
            files: A mapping from names to bytes, text or a `Path`, or a list of paths. Or one file's name.
            content: That one file's content.

        Raises:
            InputError: A name is refused, a host file cannot be read, or there is no room.
        """
        uploads = check_files(files if content is None else {check_name(files): content})
        await self._use(lambda session: session.upload(uploads))

    async def save(self, path: str | os.PathLike[str]) -> Snapshot:
        """Write a snapshot, once any running cell has ended. The session goes on as it was.

        It holds the files, each language's state, the extra packages and the notebook so far.

        Args:
            path: The file to write, which only its owner can read. One that is there is replaced in one step.

        Returns:
            The path, the size, and what could not be saved.

        Raises:
            SnapshotError: It would be over `max_snapshot_bytes`, or cannot be written.
        """
        from kernelexec.snapshots.file import Draft  # A program that saves nothing need not wait for this import.

        target = checked_path(path)

        async def work(session: RecordedSession) -> Snapshot:
            with contextlib.closing(await in_thread(Draft, target)) as draft:
                lost = await session.save(draft.file)
                size = draft.file.seek(0, os.SEEK_END)
                await in_thread(draft.commit)
            return Snapshot(Path(path), size, lost)

        return await self._use(work)

    async def fork(self, count: int = 1) -> list[AsyncSession]:
        """Return `count` new sessions that start as this one is, once any running cell has ended.

        Each has its own sandbox, with this one's settings and tools, and outlives it.

        Raises:
            CapacityError: That many more sessions cannot be open. None was made.
            SnapshotError: The state is over `max_snapshot_bytes`, or cannot be written.
            InputError: The session has a `workdir`.
        """
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise InputError(f"fork takes a number of sessions, from 1 up, and not {count!r:.50}.")
        branches = await self._use(lambda session: session.fork(count))
        return [AsyncSession(self._lazy.beside(branch), self.portal, self._interpreter) for branch in branches]

    async def offer(self) -> Offer:
        """Return the settings, languages, packages and tools that this session has."""
        return await self.portal.call(self._lazy.offer())

    def offer_now(self) -> Offer:
        """`offer`, for code that cannot await. It starts no sandbox, so it blocks only briefly."""
        return CoreTask(self._lazy.offer()).future.result()

    def note(self, markdown: str) -> None:
        """Add a Markdown cell to the notebook, after the cells so far. This is never awaited."""
        CoreTask(self._lazy.note(check_code(markdown)))

    async def notebook(self) -> dict[str, Any]:
        """Return the cells so far, with their outputs and input files, as an nbformat notebook."""
        from kernelexec.export.notebook import build_notebook  # nbformat is slow to import.

        entries = await self.portal.call(self._lazy.entries())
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
        """End the session for good, with its variables and files, even if it is parked. Closing twice does no harm."""
        if os.getpid() == self._pid:
            await self.portal.call(self._lazy.close())

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


async def use_recorded(session: AsyncSession, work: Callable[[RecordedSession], Awaitable[_T]]) -> _T:
    """For the server, which needs more than the public methods."""
    return await session._use(work)


async def run_in_session(
    session: AsyncSession, source: Source, changes: Mapping[str, Any], on_output: OnOutput | None
) -> Result:
    """For the server too, whose `source` may have extras."""
    lazy = session._prepare()

    async def work(listener: Listener | None) -> Result:
        return await (await lazy.opened()).run(source, changes, listener)

    return await session.portal.stream(work, on_output)
