"""A session on this machine: many cells in one sandbox, one at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from kernelexec.backends.local.capacity import Capacity
from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.protocol import BackendSession, Uploads
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import ClosedError
from kernelexec.execution.cell import Run
from kernelexec.result import Listener, Result

_T = TypeVar("_T")


def _state_notice(run: Run) -> str | None:
    if not run.outcome.lost:
        return "The session's variables and files are kept." if run.was_interrupted else None
    titles = " and ".join(LANGUAGES[name].title for name in sorted(run.outcome.lost))
    reason = "It did not stop when interrupted, so its processes were killed. " if run.is_still_running else ""
    return f"{reason}The session's {titles} state is lost; the files are still there."


class LocalSession(BackendSession):
    def __init__(self, sandbox: ClaimedSandbox, settings: Settings, capacity: Capacity) -> None:
        self._sandbox = sandbox
        self._kernels = sandbox.kernels
        self._workspace = sandbox.workspace
        self._settings = settings
        self._capacity = capacity

    def _settings_for(self, changes: Mapping[str, Any]) -> Settings:
        settings = self._settings.replace(changes)
        self._sandbox.check_language(settings.language)
        return settings

    def _check_alive(self) -> None:
        self._sandbox.check_open()
        if not self._sandbox.is_alive:
            raise ClosedError("The session's sandbox was killed from outside. Open a new session.")

    async def run(self, code: str, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        settings = self._settings_for(changes)
        async with self._capacity.turn(self._sandbox.lock):
            running = asyncio.create_task(self._run_cell(code, settings, listener))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                # The next cell must find the kernel at rest, so this one is let start, stopped and seen out.
                await asyncio.sleep(0)
                self._sandbox.interrupt()
                await asyncio.gather(running, return_exceptions=True)
                raise

    async def _run_cell(self, code: str, settings: Settings, listener: Listener | None) -> Result:
        self._check_alive()
        lost = self._kernels.forget_dead()  # Between cells.
        run = await self._sandbox.execute(code, settings, listener, is_last=False)
        if run.is_still_running:
            await self._sandbox.kill_processes()
            lost |= self._kernels.forget_all()
        lost |= self._kernels.forget_dead()
        run.outcome = replace(run.outcome, lost=run.outcome.lost | lost)
        notice = _state_notice(run)
        if notice:
            run.transcript.add_notice(notice)
        return await self._sandbox.collect(run)

    async def complete(self, code: str, cursor: int | None = None, *, language: str | None = None) -> dict[str, Any]:
        settings = self._settings_for({"language": language})
        async with self._capacity.turn(self._sandbox.lock):
            self._check_alive()
            kernel = await self._kernels.get(settings.language)
            return await kernel.ask("complete_request", {"code": code, "cursor_pos": cursor})

    async def upload(self, files: Uploads) -> None:
        await self._between_cells(self._workspace.upload, files)

    async def download(self, name: str) -> bytes:
        return await self._between_cells(self._workspace.download, name)

    async def list_files(self) -> dict[str, int]:
        return await self._between_cells(self._workspace.sizes)

    async def _between_cells(self, blocking_work: Callable[..., _T], *arguments: Any) -> _T:
        async with self._sandbox.lock:
            self._sandbox.check_open()
            return await in_thread(blocking_work, *arguments)

    async def interrupt(self) -> None:
        self._sandbox.interrupt()

    async def reset(self) -> None:
        if self._sandbox.is_running_cell:  # Killed first, so that its result tells of the loss.
            await self._sandbox.kill_processes()
        async with self._sandbox.lock:
            self._sandbox.check_open()
            await self._sandbox.kill_processes()
            self._kernels.forget_all()
            self._kernels.new_transcript()

    async def close(self) -> None:
        await self._sandbox.close()
