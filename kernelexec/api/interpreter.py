"""`AsyncInterpreter`. blocking.py makes `Interpreter` out of it."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Self, Unpack

from kernelexec.api import read_ahead
from kernelexec.api.inputs import Files, check_files, checked_path, while_describing
from kernelexec.api.keeping.base import Keeper, RecordedSession, SessionInfo
from kernelexec.api.keeping.local import LocalKeeper
from kernelexec.api.lazy import Begin, LazySession
from kernelexec.api.options import AttachOptions, CallOptions, MapOptions
from kernelexec.api.portal import CoreTask, OnOutput, Portal, close_when_dropped
from kernelexec.api.records import complete_result
from kernelexec.api.session import AsyncSession
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.common.telemetry import span
from kernelexec.common.text import check_code
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings, load_settings
from kernelexec.config.keywords import CallKeywords, InterpreterKeywords, SandboxKeywords, StrPath
from kernelexec.config.settings import without_none
from kernelexec.errors import ClosedError, InputError, SandboxError
from kernelexec.execution.source import Extras, Source
from kernelexec.execution.toolbox import Hook, Toolbox, Tools
from kernelexec.result import Listener, Result
from kernelexec.sandbox.diagnosis import unsupported_system

# How far `map` runs ahead of its reader, in pools, so that one slow cell leaves no core idle.
_READ_AHEAD = 4


def _local_keeper(settings: Settings) -> Keeper:
    reason = unsupported_system()
    if reason:
        raise SandboxError(f"Cannot create a sandbox: {reason}")
    from kernelexec.backends.local.backend import LocalBackend  # It can be imported only on Linux.

    return LocalKeeper(LocalBackend(settings))


def _sandbox_request(options: Mapping[str, Any]) -> SandboxRequest:
    """From the keywords of a call or session."""
    changes = without_none(options)
    files = check_files(changes.pop("files", None))
    tools = changes.pop("tools", None)
    hook = changes.pop("on_tool_call", None)
    return SandboxRequest(changes, files, Toolbox(tools, hook) if tools else None)


async def _resume(path: Path, keeper: Keeper, request: SandboxRequest) -> RecordedSession:
    from kernelexec.snapshots.file import open_file

    with await in_thread(open_file, path) as snapshot:
        return await keeper.resume(snapshot, request)


class AsyncInterpreter:
    """Runs cells, each in a fresh kernel and sandbox. This is `Interpreter`, with its methods awaited.

    It can be used from any asyncio loop, and from one after another.

    Args:
        config: A TOML file of settings. By default, the one that `KERNELEXEC_CONFIG` names.
        **settings: These win over `KERNELEXEC_*` and the file. docs/settings.md explains each.

    Raises:
        InputError: A setting is bad.
        SandboxError: This system is not Linux.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     async with AsyncInterpreter(memory="1GiB") as box:
        ...         return (await box.run("6 * 7")).output
        >>> asyncio.run(main())
        '42\\n'
    """

    def __init__(self, *, config: StrPath | None = None, **settings: Unpack[InterpreterKeywords]) -> None:
        self._set_up(functools.partial(_local_keeper, load_settings(config, **settings)))

    @classmethod
    def over(cls, make_keeper: Callable[[], Keeper]) -> Self:
        """An interpreter on another backend. `make_keeper` is called once in each process that uses it."""
        self = cls.__new__(cls)
        self._set_up(make_keeper)
        return self

    def _set_up(self, make_keeper: Callable[[], Keeper]) -> None:
        self.portal = Portal()
        self._make_keeper = make_keeper
        self._keepers_by_pid = {os.getpid(): make_keeper()}
        self._is_closed = False
        close_when_dropped(self, self.keeper.close)

    @property
    def keeper(self) -> Keeper:
        """What has this process's backend and sessions. It is for kernelexec's own server."""
        if self._is_closed:
            raise ClosedError("The interpreter is closed.")
        pid = os.getpid()
        if pid not in self._keepers_by_pid:  # A forked child leaves its parent's sandboxes alone.
            self._keepers_by_pid.setdefault(pid, self._make_keeper())
        return self._keepers_by_pid[pid]

    def _prepare_call(
        self, code: object, options: Mapping[str, Any], extras: Extras | None = None
    ) -> tuple[read_ahead.Call, int]:
        """Check the input on the caller's thread. Return what the core loop is to run, and the bytes that it holds."""
        options = dict(options)
        source = Source.checked(code, *(options.pop(name, None) for name in ("stdin", "args", "script")))
        source = replace(source, extras=extras) if extras else source
        request = _sandbox_request(options)
        keeper = self.keeper
        self.portal.lend_loop(request)

        async def call(listener: Listener | None) -> Result:
            async with keeper.turn():
                with span("call"):
                    running = keeper.backend.call(source, request, listener)
                    result, inputs = await while_describing(running, request.files)
            await complete_result(result, source, keeper.backend)
            result.inputs = inputs
            return result

        held = [source.code, source.stdin, *(upload.source for upload in request.files.values())]
        return call, sum(len(item) for item in held if isinstance(item, str | bytes))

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
        stdin: str | bytes | None = None,
        args: Sequence[str] | None = None,
        script: bool | None = None,
        **settings: Unpack[SandboxKeywords],
    ) -> Result:
        """Run one cell in a new kernel and sandbox. Cancelling this, or Ctrl-C, kills the sandbox.

        Args:
            code: The cell's text.
            language: `python`, `r` or `bash`. By default, the interpreter's.
            timeout: The cell's wall time in seconds. By default, 60.
            files: For the workspace: a mapping from names to bytes, text or a `Path`, or a list of paths.
            tools: Functions of the host that the cell may call, as a list or by name.
            on_tool_call: Is given each tool call's name and arguments. It refuses one by returning False.
            on_output: Is given each `Chunk` as the cell runs, on the caller's thread or loop.
            stdin: The cell's standard input. By default it is empty.
            args: Its command-line arguments.
            script: Run it as its interpreter would: no last value, no magics, and any traceback on stderr.
            **settings: Changes for this call alone.

        Returns:
            The result, whatever the cell did.

        Raises:
            InputError: The code, a file or a setting is refused.
            CapacityError: The pool and its queue are full, and nothing ran.
            SandboxError: No sandbox could be had.
            PackageError: The extra packages could not be installed.
        """
        named = {"language": language, "timeout": timeout, "files": files, "tools": tools, "on_tool_call": on_tool_call}
        for_script = {"stdin": stdin, "args": args, "script": script}
        call, _ = self._prepare_call(code, {**named, **for_script, **settings})
        return await self.portal.stream(call, on_output)

    async def map(
        self, cells: Iterable[str | Mapping[str, Any]], **options: Unpack[MapOptions]
    ) -> AsyncGenerator[Result, None]:
        """Run many cells side by side, each as `run` would, and yield their results in order.

        Args:
            cells: Each is code, or a mapping of `code` and keywords for that cell. They are read as needed.
            **options: Keywords of `run` for every cell, but not `on_output`.

        Raises:
            InputError: As from `run`, like the other errors. The cells that are under way are then killed.
        """
        if isinstance(cells, str):
            raise InputError("map takes a list of cells. Use run for one.")
        pool_size = (await self.offer()).settings.concurrency or 1
        ahead = read_ahead.ReadAhead(read_ahead.cells_at_once(pool_size))
        ready: deque[Result] = deque()
        input_sizes: deque[int] = deque()  # Of each cell whose result is still to be yielded.
        input_bytes = 0

        async def next_result() -> Result:
            nonlocal input_bytes
            input_bytes -= input_sizes.popleft()
            if not ready:
                await self.portal.call(ahead.take_into(ready))
            return ready.popleft()

        try:
            for cell in cells:
                keywords: dict[str, Any] = {**options, **(cell if isinstance(cell, Mapping) else {"code": cell})}
                code = keywords.pop("code", None)
                call, size = self._prepare_call(code, keywords)
                ahead.add(call)
                # What all the cells are given is held only once.
                has_own_data = isinstance(cell, Mapping) and cell.keys() & {"files", "stdin"}
                input_sizes.append(size if has_own_data else len(code))
                input_bytes += input_sizes[-1]
                while len(input_sizes) >= _READ_AHEAD * pool_size or input_bytes > read_ahead.MOST_BYTES:
                    yield await next_result()
            while input_sizes:
                yield await next_result()
        finally:
            ahead.cancel()

    def session(self, **options: Unpack[CallOptions]) -> AsyncSession:
        """Make a session: one sandbox that keeps its files and variables between cells.

        It opens on entering `with`, or on first use.

        Args:
            **options: `files`, `tools`, `on_tool_call` and settings, as for `run`. They hold for every cell.

        Raises:
            InputError: A file or a setting is refused.
        """
        return self._lazy_session(None, options)

    def resume(self, snapshot: StrPath, **options: Unpack[CallOptions]) -> AsyncSession:
        """Make a new session from a snapshot. Await it, or it opens on first use.

        Args:
            snapshot: What `Session.save` returned, or its path. The file is only read, and can be resumed again.
            **options: As for `session`. A snapshot brings no settings, variables of `env` or tools.

        Raises:
            SnapshotError: The file is missing, damaged or too large, or its files do not fit the limits.
            PackageError: Its extra packages could not be installed.
        """
        return self._lazy_session(functools.partial(_resume, checked_path(snapshot)), options)

    def attach(self, session_id: str, **options: Unpack[AttachOptions]) -> AsyncSession:
        """Return the session that has this id, whether it is awake or parked. Await it, or it is found on first use.

        Args:
            session_id: Its `Session.id`, from this process, an earlier one, or any client of the same server.
            **options: `env`, `tools` and `on_tool_call`, which are never stored. They hold once it is next revived.

        Raises:
            ClosedError: It has been closed, has expired, or never was.
        """
        others = options.keys() - AttachOptions.__optional_keys__
        if others:
            raise InputError(f"attach does not take {min(others)}, as a session keeps the settings that it has.")
        if not isinstance(session_id, str):
            raise InputError(f"A session's id is a string, not {type(session_id).__name__}.")
        wanted = str(session_id).strip()
        return self._lazy_session(lambda keeper, request: keeper.attach(wanted, request), options, exists=True)

    def _lazy_session(self, begin: Begin | None, options: Mapping[str, Any], *, exists: bool = False) -> AsyncSession:
        request = _sandbox_request(options)
        self.keeper.backend.check(request)
        return AsyncSession(LazySession(self.keeper, request, begin, exists=exists), self.portal, interpreter=self)

    async def sessions(self) -> list[SessionInfo]:
        """Return the sessions that can be attached, the most recently used first.

        Raises:
            InputError: The server does not let this token list them.
        """
        return await self.portal.call(self.keeper.sessions())

    async def warm(self, /, code: str = "", **settings: Unpack[CallKeywords]) -> None:
        """Build the image if need be, and wait until spares are ready, so that the next call is fast.

        Args:
            code: A cell like those to come. It is not run: the libraries that it names choose the template.
            **settings: As those calls will have them.
        """
        await self.portal.call(self.keeper.backend.warm(check_code(code), _sandbox_request(settings)))

    async def offer(self, /, *, tools: Tools | None = None, **settings: Unpack[CallKeywords]) -> Offer:
        """Return the settings, languages, packages and tools that a call with these keywords would get."""
        return await self.portal.call(self.keeper.offer(_sandbox_request({"tools": tools, **settings})))

    def offer_now(self, *, tools: Tools | None = None, **settings: Unpack[CallKeywords]) -> Offer:
        """`offer`, for code that cannot await. It starts no sandbox, so it blocks only briefly."""
        return CoreTask(self.keeper.offer(_sandbox_request({"tools": tools, **settings}))).future.result()

    async def close(self) -> None:
        """Kill every sandbox, and return once nothing of them is left. Later calls raise `ClosedError`.

        With a `state_dir`, the open sessions are parked first. Those on a server are left to it.
        """
        if self._is_closed:
            return
        keeper = self.keeper
        self._is_closed = True
        await self.portal.call(keeper.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def resume_open_file(box: AsyncInterpreter, snapshot: BinaryIO, options: Mapping[str, Any]) -> AsyncSession:
    """For the server, whose copy of a snapshot has no name."""
    return box._lazy_session(lambda keeper, request: keeper.resume(snapshot, request), options)


async def run_with_extras(box: AsyncInterpreter, code: str, extras: Extras, options: Mapping[str, Any]) -> Result:
    """For the server."""
    call, _ = box._prepare_call(code, options, extras)
    return await box.portal.call(call(None))
