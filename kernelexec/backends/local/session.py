"""A session on this machine: many cells in one sandbox, one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kernelexec.backends.commands import CommandOutput, Order, Started
from kernelexec.backends.local.capacity import Capacity
from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.commands import Commands
from kernelexec.backends.local.kernels import context_of, language_of, slot_of
from kernelexec.backends.local.packages import SessionPackages
from kernelexec.backends.local.restoring import Restoring
from kernelexec.backends.local.saving import Saving, Untold
from kernelexec.backends.local.staging import Staged, staging_file
from kernelexec.backends.local.workspace import check_room, memory_for
from kernelexec.backends.protocol import BackendSession, Uploads
from kernelexec.common import headroom
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import size_text
from kernelexec.common.telemetry import ignoring, span
from kernelexec.common.text import clip, plain
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, ClosedError, InputError, KernelExecError, SandboxError
from kernelexec.execution.cell import Run
from kernelexec.execution.source import Extras, Source
from kernelexec.result import Listener, Lost, Result
from kernelexec.snapshots.file import Writer, failing_as
from kernelexec.snapshots.manifest import Manifest, Packages
from kernelexec.snapshots.reports import notice_of

_T = TypeVar("_T")
# Opens so many sessions like this one, from the snapshot that its second argument makes.
Branch = Callable[[int, Callable[[], Awaitable[Staged]]], Awaitable[Sequence["LocalSession"]]]
_log = logging.getLogger(__name__)
_KILLED_AFTER_CANCELLING = "its kernel ended during a cell that was cancelled, or did not stop and was killed"
_FINISH_SECONDS = 1.0  # For threads and exit handlers. Jupyter gives a kernel little more to shut down.


def _state_notice(run: Run) -> str | None:
    if not run.outcome.lost:
        return "The session's variables and files are kept." if run.was_interrupted else None
    titles = " and ".join(LANGUAGES[name].title for name in sorted(run.outcome.lost))
    reason = "It did not stop when interrupted, so its processes were killed. " if run.is_still_running else ""
    return f"{reason}The session's {titles} state is lost; the files are still there."


class LocalSession(BackendSession):
    def __init__(self, sandbox: ClaimedSandbox, settings: Settings, capacity: Capacity, branch: Branch) -> None:
        self._sandbox = sandbox
        self._kernels = sandbox.kernels
        self._workspace = sandbox.workspace
        self._settings = settings
        self._capacity = capacity
        self._branch = branch
        self._packages = SessionPackages(sandbox, settings)
        self._commands = Commands(sandbox)
        self._last_lost: frozenset[str] = frozenset()  # The languages that lost their state with the last cell.
        self._untold = Untold()

    @property
    def is_alive(self) -> bool:
        return self._sandbox.is_alive

    def _settings_for(self, changes: Mapping[str, Any]) -> Settings:
        settings = self._settings.replace(changes)
        self._sandbox.check_language(settings.language)
        return settings

    def _check_alive(self) -> None:
        self._sandbox.check_open()
        if not self._sandbox.is_alive:
            raise ClosedError("The session's sandbox was killed from outside.")

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        settings = self._settings_for(changes)
        async with self._capacity.turn(self._sandbox.lock):
            running = asyncio.create_task(self._run_cell(source, settings, listener))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                # The next cell must find the kernel at rest, so this one is let start, stopped and seen out.
                running.add_done_callback(self._pass_on_losses)
                await asyncio.sleep(0)
                self._sandbox.interrupt()
                await asyncio.gather(running, return_exceptions=True)
                raise

    def _pass_on_losses(self, unread: asyncio.Task[Result]) -> None:
        """Nobody gets a cancelled cell's result, so the next one tells what it would have."""
        if unread.cancelled() or unread.exception():
            return
        result = unread.result()
        gone = [Lost(language, "every variable", _KILLED_AFTER_CANCELLING) for language in sorted(self._last_lost)]
        self._untold = Untold([*result.lost, *gone], result.state_lost, is_restored=False)

    async def _run_cell(self, source: Source, settings: Settings, listener: Listener | None) -> Result:
        await self._sandbox.prepare_for_cell(settings)
        self._check_alive()
        lost = self._kernels.forget_dead()  # Between cells.
        slot = slot_of(settings.language, source.extras.context)
        if not self._kernels.started():
            await self._start_first_kernel(slot, source.code)
        # A script starts from nothing and runs to its exit, so it cannot use the kernel that has the state.
        with self._kernels.set_aside(slot) if source.script else contextlib.nullcontext():
            run = await self._sandbox.execute(source, settings, listener, in_session=True, is_last=source.script)
        if run.is_still_running:
            await self._sandbox.kill_processes()
            lost |= self._kernels.forget_all()
        lost |= self._kernels.forget_dead()
        run.outcome = replace(run.outcome, lost=run.outcome.lost | lost)
        self._last_lost = run.outcome.lost
        notice = _state_notice(run)
        if notice:
            run.transcript.add_notice(notice)
        untold, self._untold = self._untold, Untold()
        if untold.lost:
            run.transcript.notices.insert(0, notice_of(untold.lost, is_restored=untold.is_restored))
        result = await self._sandbox.collect(run)
        result.lost = list(untold.lost)
        result.state_lost |= untold.is_rolled_back
        return result

    async def _start_first_kernel(self, slot: str, code: str) -> None:
        """With no kernel left, no cell could end the processes that have used up a limit."""
        try:
            await self._kernels.get(slot, code)
        except SandboxError:
            await self._sandbox.kill_processes()
            self._kernels.transcript.add_notice(
                "Background processes were killed, as no kernel could start beside them."
            )

    async def complete(self, code: str, cursor: int | None = None, *, language: str | None = None) -> dict[str, Any]:
        return await self._ask(language, "complete_request", {"code": code, "cursor_pos": cursor})

    async def inspect(self, code: str, cursor: int | None = None, *, language: str | None = None) -> str:
        reply = await self._ask(language, "inspect_request", {"code": code, "cursor_pos": cursor})
        return clip(plain(reply.get("text", "")), self._settings.max_output_chars)

    async def _ask(self, language: str | None, kind: str, content: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings_for({"language": language})
        async with self._capacity.turn(self._sandbox.lock):
            self._check_alive()
            kernel = await self._kernels.get(settings.language)
            return await kernel.ask(kind, content)

    async def install(
        self, packages: Sequence[str] | None = None, *, r_packages: Sequence[str] | None = None
    ) -> dict[str, list[str]]:
        async with self._sandbox.lock:
            self._check_alive()
            await self._packages.add(Packages.model_construct(packages=packages or (), r_packages=r_packages or ()))
        return {name: list(pins) for name, pins in self._packages.pins}

    async def save(self, writer: Writer) -> Manifest:
        async with self._sandbox.lock:  # With no turn of the pool, as a busy one must not keep it from being parked.
            return await self._save(writer, self._settings.env)

    async def _save(self, writer: Writer, secrets: Mapping[str, str]) -> Manifest:
        self._check_alive()
        async with self._sandbox.files_lock:
            with span("session.save", sandbox=self._sandbox.id):
                return await Saving(self._sandbox, self._settings, writer, secrets).run(self._packages, self._untold)

    async def fork(self, count: int) -> Sequence[LocalSession]:
        if self._settings.workdir:
            raise InputError("A session with a workdir cannot be forked, as its branches would share that folder.")

        async def save_to(path: Path) -> Staged:
            with failing_as("write the snapshot"), path.open("r+b") as file:
                writer = Writer(file, self._settings.max_snapshot_bytes, has_checksum=False)
                return Staged(path, await self._save(writer, secrets={}))  # The branches are given the same ones.

        async with self._capacity.turn(self._sandbox.lock):
            with staging_file(self._sandbox.shelves) as path:
                return await self._branch(count, functools.partial(save_to, path))

    async def restore(self, staged: Staged, lost: Sequence[Lost]) -> None:
        """In a new session. `lost` is what is known to be so already."""
        async with self._sandbox.lock:
            with span("session.restore", sandbox=self._sandbox.id), self._sandbox.growing():
                lost = [*staged.manifest.lost, *lost, *await self._packages.repeat(staged.manifest)]
                lost += await Restoring(self._sandbox, self._settings, staged).run()
        self.lost = list(dict.fromkeys(lost))
        self._untold = Untold(self.lost, staged.manifest.is_rolled_back)

    async def upload(self, files: Uploads) -> None:
        check_room(files, self._settings)
        if not files:
            return
        room = memory_for(files, self._settings)
        async with self._sandbox.files_lock, self._sandbox.budget.admitting(room, sandboxes=0):
            self._sandbox.check_open()
            await in_thread(self._workspace.upload, files)
            self._sandbox.take_growth_as_settled()

    async def download(self, name: str) -> bytes:
        found = await self._read_files(self._workspace.download, name, headroom.ALWAYS_COPIED_BYTES)
        if isinstance(found, bytes):
            return found
        async with headroom.copying_out(found) as room:
            found = await self._read_files(self._workspace.download, name, room)
        if isinstance(found, bytes):
            return found
        raise CapacityError(
            f"The host has no memory for {name!r}: it takes {size_text(found)}, and {size_text(room)} are left. "
            "The file is still there. Try again later, or split it in a cell."
        )

    async def list_files(self) -> dict[str, int]:
        return await self._read_files(self._workspace.sizes)

    async def _read_files(self, blocking_work: Callable[..., _T], *arguments: Any) -> _T:
        async with self._sandbox.files_lock:
            self._sandbox.check_open()
            return await in_thread(blocking_work, *arguments)

    async def start_command(self, order: Order) -> Started:
        self._check_alive()
        return await self._commands.start(order)

    async def read_command(self, number: int) -> CommandOutput:
        self._sandbox.check_open()
        return await self._commands.read(number)

    async def write_to_command(self, number: int, data: bytes, *, is_last: bool) -> None:
        await self._commands.write(number, data, is_last=is_last)

    async def signal_command(self, number: int, *, may_tidy_up: bool) -> None:
        self._commands.signal(number, may_tidy_up=may_tidy_up)

    async def drop_command(self, number: int) -> None:
        self._commands.drop(number)

    async def end_context(self, language: str, context: str) -> None:
        async with self._sandbox.files_lock:  # Not in the middle of a snapshot.
            self._kernels.forget(slot_of(language, context))

    async def interrupt(self) -> None:
        self._sandbox.interrupt()

    async def reset(self) -> None:
        if self._sandbox.is_running_cell:  # Killed first, so that its result tells of the loss.
            await self._sandbox.kill_processes()
        async with self._sandbox.lock:
            self._sandbox.check_open()
            await self._forget_everything()

    async def _forget_everything(self) -> None:
        await self._sandbox.kill_processes()
        self._kernels.forget_all()
        self._kernels.new_transcript()
        if not self._untold.is_restored:  # What a cancelled cell has cost no longer matters.
            self._untold = Untold()

    async def finish(self) -> list[str]:
        async with self._sandbox.lock:
            self._check_alive()
            for slot in self._kernels.with_state():
                settings = self._settings.model_copy(update={"language": language_of(slot)})
                last_cell = Source("", extras=Extras(context=context_of(slot), seconds=_FINISH_SECONDS))
                await self._sandbox.execute(last_cell, settings, None, in_session=True, is_last=True)
            await self._forget_everything()
            async with self._sandbox.files_lock:
                return await self._workspace.names_changed_since_last_cell()

    async def close(self, *, is_saved: bool = False) -> None:
        try:
            # In a workdir, unwritten data would be missed.
            if self._settings.workdir and not is_saved and not self._sandbox.lock.locked():
                with ignoring((KernelExecError, OSError), _log, "finishing a session"):
                    await self.finish()
        finally:
            await self._sandbox.close()
