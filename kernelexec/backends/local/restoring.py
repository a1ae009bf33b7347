"""Restores a snapshot in a new sandbox: the files, and then each language in a kernel of its own."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.kernels import language_of
from kernelexec.backends.local.snapshot_steps import lost_in, take_step
from kernelexec.backends.local.staging import Staged
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, InputError, SnapshotError
from kernelexec.execution.messages import Message
from kernelexec.result import Lost
from kernelexec.snapshots.file import failing_as
from kernelexec.snapshots.manifest import LanguagePart, Part

# A kernel that dies on one variable is followed by one that passes over it.
_MOST_KERNELS = 20


class Restoring:
    def __init__(self, sandbox: ClaimedSandbox, settings: Settings, staged: Staged) -> None:
        self._sandbox = sandbox
        self._kernels = sandbox.kernels
        self._settings = settings
        self._staged = staged
        self._manifest = staged.manifest
        self._path_in_sandbox = ""

    async def run(self) -> list[Lost]:
        async with self._snapshot_shown():
            lost = await self._restore_files()
            for slot, part in self._manifest.languages.items():
                lost += await self._restore_language(slot, part)
        self._sandbox.cell_count = self._manifest.cell_count
        # None of this is the next cell's doing.
        await self._sandbox.workspace.take_stock()
        await self._sandbox.new_limits_hit()
        self._kernels.new_transcript()
        for output in self._manifest.unread_outputs:
            self._add_output(dict(output))
        return lost

    @contextlib.asynccontextmanager
    async def _snapshot_shown(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            with failing_as("show the snapshot to its sandbox"):
                path = stack.enter_context(self._sandbox.shelf.showing(self._staged.path))
                self._path_in_sandbox = path or await in_thread(self._copy_into_sandbox)
            yield

    def _copy_into_sandbox(self) -> str:
        """With a read-only cache_dir, this is the only way in, and has room for about 100 MiB."""
        with self._staged.path.open("rb") as file:
            self._sandbox.workspace.files.put("run/snapshot", file, 0o400)
        return "/run/snapshot"

    def _step(self, name: str, part: Part) -> dict[str, Any]:
        masks = [(mask.name, mask.marker) for mask in self._manifest.masks]
        return {"do": name, "path": self._path_in_sandbox, "offset": part.offset, "size": part.size, "masks": masks}

    async def _restore_files(self) -> list[Lost]:
        kernel = await self._kernels.get(self._settings.language)
        step = self._step("restore_files", self._manifest.files)
        report = await take_step(kernel, self._settings, step)
        if report is None or report["error"]:
            await self._check_memory()
            cause = report["error"] if report else "their sandbox ran out of memory, or was killed"
            raise SnapshotError(
                f"The snapshot's files cannot be restored: {cause:.500}. "
                "They need as much disk, memory and max_files as the session that saved them had."
            )
        return lost_in(report, None)

    async def _restore_language(self, slot: str, part: LanguagePart) -> list[Lost]:
        language = language_of(slot)
        if not self._has_language(language):
            return _all_lost(language, part, "the image does not have that language")
        reason = "loading them ended the kernel"
        for _ in range(_MOST_KERNELS):
            kernel = await self._kernels.get(slot, " ".join(part.libraries))
            if self._manifest.has_workspace_files or self._settings.workdir:
                kernel = await self._kernels.replace_if_shadowed(slot)
            step = self._step("restore_state", part)
            report = await take_step(kernel, self._settings, step, self._sandbox.services.kernel_setup)
            if report and not report["error"]:
                kernel.has_state = True
                return lost_in(report, language)
            self._kernels.forget(slot)
            await self._check_memory()
            if report:
                reason = f"they could not be loaded ({report['error']:.500})"
                break
        return _all_lost(language, part, reason)

    async def _check_memory(self) -> None:
        """A shortage will pass, and to go on would lose what there was no room for."""
        if (await self._sandbox.new_limits_hit())["total_memory"]:
            raise CapacityError("The session cannot be restored now, as total_memory leaves no room. Try again later.")

    def _has_language(self, language: str) -> bool:
        with contextlib.suppress(InputError):
            if language in LANGUAGES:
                self._sandbox.check_language(language)
                return True
        return False

    def _add_output(self, output: dict[str, Any]) -> None:
        content = {"name": "stdout", "text": "", "data": {}} | output
        self._kernels.transcript.add_message(Message(output["output_type"], content, 0, len(json.dumps(output))))


def _all_lost(language: str, part: LanguagePart, reason: str) -> list[Lost]:
    return [Lost(language, name, reason) for name in part.names or ["its settings"]]
