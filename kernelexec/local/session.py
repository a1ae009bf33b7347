"""A claimed sandbox and its kernels. A call is a session of one cell, which is marked as the last."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..config import Settings, size_text
from ..contract import Listener, Uploads
from ..errors import ClosedError, InputError, MissingFileError, SandboxError
from ..execution import attachments, ending
from ..execution.cell import Cell, Run, build_result, drive
from ..execution.kernel import Kernel
from ..execution.transcript import Transcript
from ..names import readable_names
from ..result import Chunk, Result
from ..sandbox.runtime import Template
from ..threads import in_thread
from ..tools import Toolbox
from . import uploads
from .capacity import Capacity
from .changes import Changes
from .spares import Spare, Spares
from .wiring import Wiring

_REQUEST_SECONDS = 10


class NeverRanError(SandboxError):
    """The kernel had died before the cell began, so the cell can safely be sent to another."""


class LocalSession:
    def __init__(
        self,
        spare: Spare,
        spares: Spares,
        settings: Settings,
        toolbox: Toolbox | None,
        capacity: Capacity,
        on_close: Callable[[LocalSession], None],
    ) -> None:
        self._sandbox, self.spares, self._settings = spare.sandbox, spares, settings
        self._capacity, self._on_close = capacity, on_close
        self._kernels: dict[str, Kernel] = {settings.language: spare.kernel}
        self._used: set[Kernel] = set()
        self._wiring = Wiring(settings, toolbox)
        self._order = asyncio.Lock()
        self._stop: asyncio.Future[None] | None = None
        self._cells = 0
        self._changes = Changes(spare.sandbox.files)
        self._limits_hit: Counter[str] = Counter()
        self._closed = False
        self._new_transcript()

    async def begin(self, files: Uploads) -> None:
        self._sandbox.claim()
        try:
            await self._wiring.connect(self._sandbox, lambda notice: self._transcript.add_notice(notice))
        except OSError as error:
            raise NeverRanError(f"Cannot create a sandbox: {error}") from None
        if files:
            await self.upload(files)

    def _new_transcript(self) -> None:
        self._transcript = Transcript(self._settings)
        for kernel in self._kernels.values():
            kernel.sink = self._transcript

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("The session is closed.")

    async def run(self, code: str, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        settings = self._settings.replace(changes)
        self.spares.site.check_language(settings.language)
        async with self._capacity.turn(self._order):
            work = asyncio.ensure_future(self.run_cell(code, settings, listener, last=False))
            try:
                return await asyncio.shield(work)
            except asyncio.CancelledError:
                # The next cell must find the kernel at rest, so this one is stopped and seen out.
                await asyncio.sleep(0)
                await self.interrupt()
                await asyncio.gather(work, return_exceptions=True)
                raise

    async def _kernel(self, settings: Settings, code: str) -> Kernel:
        self._check_open()
        if not self._sandbox.alive:
            raise ClosedError("The session's sandbox was killed from outside. Open a new session.")
        if settings.language not in self._kernels:
            await self._start_kernel(self.spares.ready_template(settings, code), settings)
        return self._kernels[settings.language]

    async def _unshadowed(self, kernel: Kernel, settings: Settings) -> Kernel:
        """If a workspace file would have changed what the kernel preloaded, one that has preloaded nothing."""
        request = kernel.request("shadow_request", {}, {})
        await asyncio.wait([request], timeout=_REQUEST_SECONDS)
        reply = request.result() if request.done() else None
        if not (reply and reply["is_shadowed"]):
            return kernel
        self._forget(settings.language)
        return await self._start_kernel(Template(settings.language, ()), settings)

    async def _start_kernel(self, template: Template, settings: Settings) -> Kernel:
        kernel = await self.spares.site.start_kernel(self._sandbox, template, settings)
        self._kernels[settings.language] = kernel
        kernel.sink = self._transcript
        return kernel

    def _forget(self, language: str) -> bool:
        """Drop a kernel, and tell whether it had any state."""
        kernel = self._kernels.pop(language)
        kernel.close()
        had_state = kernel in self._used
        self._used.discard(kernel)
        return had_state

    def _forget_the_dead(self) -> frozenset[str]:
        dead = [language for language, kernel in self._kernels.items() if kernel.exit_code is not None]
        return frozenset(language for language in dead if self._forget(language))

    async def run_cell(
        self, code: str, settings: Settings, listener: Listener | None, *, last: bool
    ) -> Result:
        stop = self._stop = asyncio.get_running_loop().create_future()
        lost = self._forget_the_dead()
        kernel = (
            self._kernels[settings.language] if last and self._kernels else await self._kernel(settings, code)
        )
        if kernel not in self._used and self._changes.names():
            kernel = await self._unshadowed(kernel, settings)
        await self._changes.settle()
        self._cells += 1
        cell = Cell(code, self._cells, settings, last, {} if kernel in self._used else self._wiring.claim)
        self._used.add(kernel)
        transcript = self._transcript
        transcript.begin(cell.number, listener)
        run = await drive(cell, kernel, self._sandbox, transcript, stop)
        stop.cancel()
        self._check_open()
        # A cell could hide that it had begun, so it is sent again only if a first run can have had no effect.
        # In a container, that news passes through pid 1 and may have died with it.
        reached_out = self._wiring.tools or settings.has_network
        unseen = self.spares.site.runtime.forks and transcript.is_empty and not reached_out
        if last and unseen and not kernel.has_begun and run.ending.status == "crashed":
            raise NeverRanError("Cannot create a sandbox: its kernel was killed before the cell began.")
        if last and (run.was_stopped or not self._sandbox.files.are_few()):
            await self._end_processes()
        elif not last:
            for other in self._kernels.values() if run.killed_all else ():
                other.close()
                other.exit_code = other.exit_code or -9
            run.ending = replace(run.ending, lost=lost | run.ending.lost | self._forget_the_dead())
            if notice := ending.state_notice(
                run.ending, was_stopped=run.was_stopped, killed_all=run.killed_all
            ):
                transcript.add_notice(notice)
        self._new_transcript()
        if tools := self._wiring.tools:
            if tools.unrecorded:
                transcript.add_cut(f"{tools.unrecorded:,} further tool calls are not recorded in the result.")
            run.tool_calls = tools.end_cell(abandon=last or run.was_stopped)
        before, self._limits_hit = self._limits_hit, await self._sandbox.limits_hit()
        run.limits_hit = self._limits_hit - before
        result, closing = await self._build(cell, run, transcript)
        for chunk in closing:
            transcript.tell(chunk)
        result.state_lost &= not last
        result.environment = self.spares.site.record(settings)
        return result

    async def _build(self, cell: Cell, run: Run, transcript: Transcript) -> tuple[Result, list[Chunk]]:
        try:
            changed = await self._changes.since_last_cell()
        except OSError:
            changed = {}
            transcript.add_cut("The sandbox has gone, so the cell's files could not be collected.")
        collect = functools.partial(
            attachments.collect, self._sandbox.files, changed, self._changes.names(), self._settings
        )
        # A thread keeps large results from delaying other cells' deadlines, and only delays a small one.
        few = not changed or (
            self._sandbox.files.are_few() and sum(stamp.size for stamp in changed.values()) < 2**18
        )
        if few and transcript.is_small:
            return build_result(cell, run, transcript, collect)
        return await in_thread(build_result, cell, run, transcript, collect)

    async def complete(self, code: str, cursor: int, language: str | None) -> dict[str, Any]:
        async with self._capacity.turn(self._order):
            kernel = await self._kernel(self._settings.replace({"language": language}), "")
            request = kernel.request("complete_request", {"code": code, "cursor_pos": cursor}, {})
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(request, _REQUEST_SECONDS) or {}
            return {}

    async def upload(self, files: Uploads) -> None:
        await self._with_files(lambda: uploads.put_all(self._changes, files, self._settings))

    async def download(self, name: str) -> bytes:
        def read() -> bytes:
            files = self._sandbox.files
            try:
                path = f"work/{self._stored_name(name)}"
                # Only a sparse file can be larger than the disk, and reading one could fill the host's memory.
                if files.size(path) > self._settings.disk:
                    raise InputError(
                        f"{name!r} is larger than the disk limit of {size_text(self._settings.disk)}."
                    )
                return files.read(path, self._settings.disk)
            except OSError:
                raise MissingFileError(f"The workspace has no regular file {name!r}.") from None

        data: bytes = await self._with_files(read)
        return data

    def _stored_name(self, name: str) -> str:
        """The file that goes by `name`, which may stand for one that is not UTF-8."""
        renamed = readable_names(attachments.scan_workspace(self._sandbox.files)) if "%" in name else {}
        return next((stored for stored, readable in renamed.items() if readable == name), name)

    async def list_files(self) -> dict[str, int]:
        stamps = await self._with_files(lambda: attachments.scan_workspace(self._sandbox.files))
        renamed = readable_names(stamps)
        return dict(sorted((renamed.get(name, name), stamp.size) for name, stamp in stamps.items()))

    async def _with_files(self, work: Callable[[], Any]) -> Any:
        async with self._order:
            self._check_open()
            return await in_thread(work)

    async def interrupt(self) -> None:
        if self._stop and not self._stop.done():
            self._stop.set_result(None)

    async def reset(self) -> None:
        if self._stop and not self._stop.done():  # Killed first, so that its result tells of the loss.
            await self._sandbox.stop_processes()
        async with self._order:
            self._check_open()
            await self._sandbox.stop_processes()
            for language in list(self._kernels):
                self._forget(language)
            self._new_transcript()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._stop and not self._stop.done():  # A cell is running.
            await self._end_processes()
        self.spares.later(self._release())
        self._on_close(self)

    async def _end_processes(self) -> None:
        await self._sandbox.finish()
        for kernel in self._kernels.values():
            kernel.close()

    async def _release(self) -> None:
        await asyncio.sleep(0.001)  # Tearing down takes every CPU, so the result goes to its caller first.
        await self._end_processes()
        await self._wiring.close()
        async with self._order:  # Files may still be on their way in or out.
            await self._sandbox.close()
