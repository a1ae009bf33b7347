"""Saves a session: each kernel writes its language's part, and one of them the files."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.kernels import language_of
from kernelexec.backends.local.packages import SessionPackages
from kernelexec.backends.local.part_port import PART_PORT
from kernelexec.backends.local.snapshot_steps import Report, lost_in, take_step, texts_in
from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import CapacityError, SnapshotError
from kernelexec.execution.kernel import Kernel
from kernelexec.export.redaction import SHORTEST_IN_CODE, Redactor
from kernelexec.result import Lost
from kernelexec.snapshots.file import Writer, failing_as
from kernelexec.snapshots.manifest import LanguagePart, Manifest, Part
from kernelexec.snapshots.masks import Masker

_READ_SIZE = MIB
_NO_MEMORY = "The session cannot be saved now, as total_memory leaves no room for that. Try again later."
_MOST_UNREAD_BYTES = 16 * MIB


@dataclass(frozen=True)
class Untold:
    """What a restored session's next result is to tell."""

    lost: Sequence[Lost] = ()
    is_rolled_back: bool = False
    is_restored: bool = True  # If not, it is what a cancelled cell's result would have told.


class Saving:
    def __init__(self, sandbox: ClaimedSandbox, settings: Settings, writer: Writer, secrets: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._settings = settings
        self._writer = writer
        self._secrets = secrets
        self._masker = Masker(secrets)
        self._lost: list[Lost] = []
        self._lacks_memory = False
        self._own_pids: list[Any] = []

    async def run(self, packages: SessionPackages, untold: Untold) -> Manifest:
        earlier_limits = await self._sandbox.new_limits_hit()
        try:
            with failing_as(f"save the session, which needs the port {PART_PORT} of its sandbox"):
                await self._sandbox.part_port.open()
            # The languages come first, as they write out their open files.
            languages = await self._save_languages()
            files, has_workspace_files = await self._save_files()
        except SnapshotError:
            self._sandbox.check_open()  # Which would be the cause.
            raise
        finally:  # What saving has met is no cell's doing.
            limits = await self._sandbox.new_limits_hit()
            self._sandbox.keep_for_next_cell(earlier_limits)
        if limits["total_memory"]:
            raise CapacityError(_NO_MEMORY)
        unread_outputs = self._unread_outputs()
        redact = Redactor(self._secrets, SHORTEST_IN_CODE).value
        lost = [Lost(item.language, redact(item.name), redact(item.reason)) for item in (*untold.lost, *self._lost)]
        return Manifest(
            saved_at=time.time(),
            image=self._sandbox.image_id,
            cell_count=self._sandbox.cell_count,
            files=files,
            has_workspace_files=has_workspace_files,
            languages=languages,
            installs=packages.installs,
            pins=packages.pins,
            masks=await in_thread(self._masker.masks) if self._secrets else [],
            salt=self._masker.salt,
            lost=list(dict.fromkeys(lost)),
            is_rolled_back=untold.is_rolled_back,
            unread_outputs=unread_outputs,
        )

    async def _save_languages(self) -> dict[str, LanguagePart]:
        parts = {}
        for slot, kernel in self._sandbox.kernels.started().items():
            language = language_of(slot)
            if not kernel.has_state:
                report = await take_step(kernel, self._settings, {"do": "name_own_processes"})
                self._own_pids += report["pids"] if report else []
                continue
            part, report = await self._save_part(kernel, {"do": "save_state"})
            if report is None:
                self._lost.append(Lost(language, "every variable", "its kernel had ended"))
                continue
            self._own_pids += report["pids"]
            self._lost += lost_in(report, language)
            described = {name: texts_in(report[name]) for name in ("libraries", "names")}
            parts[slot] = LanguagePart(offset=part.offset, size=part.size, **described)
        return parts

    async def _save_files(self) -> tuple[Part, bool]:
        async with self._any_kernel() as kernel:
            step = {"do": "save_files", "own_pids": self._own_pids, "has_workdir": self._settings.workdir is not None}
            part, report = await self._save_part(kernel, step)
        if report is None:
            raise SnapshotError("Cannot save the session: a kernel ended while it wrote the files. Try again.")
        self._lost += lost_in(report, None)
        return part, bool(report.get("has_workspace_files"))

    @contextlib.asynccontextmanager
    async def _any_kernel(self) -> AsyncIterator[Kernel]:
        kernels = self._sandbox.kernels
        # The smaller a kernel is, the sooner it forks, and the likelier it is to have the memory for that.
        alive = {name: kernel for name, kernel in kernels.started().items() if kernel.exit_code is None}
        if alive:
            yield alive.get("bash") or next(iter(alive.values()))
            return
        with kernels.set_aside(self._settings.language):  # The next cell is still to tell of a kernel that has died.
            kernel = await kernels.get(self._settings.language)
            report = await take_step(kernel, self._settings, {"do": "name_own_processes"})
            self._own_pids += report["pids"] if report else []
            yield kernel

    async def _save_part(self, kernel: Kernel, step: dict[str, Any]) -> tuple[Part, Report | None]:
        offset = self._writer.begin_part()
        receiving = asyncio.create_task(self._sandbox.part_port.serve(self._store_attempt))
        try:
            with self._sandbox.growing(stop=self._give_up):
                report = await take_step(kernel, self._settings, step | {"port": PART_PORT})
        finally:
            receiving.cancel()
            (failure,) = await asyncio.gather(receiving, return_exceptions=True)
        if isinstance(failure, Exception):
            with failing_as("save the session"):
                raise failure
        if report and report["error"]:
            raise SnapshotError(f"Cannot save the session: {report['error']:.500}.")
        if report and report["size"] != self._writer.size - offset:
            raise SnapshotError("Cannot save the session: not all of its state arrived. Try again.")
        return Part(offset=offset, size=self._writer.size - offset), report

    async def _give_up(self) -> None:
        self._lacks_memory = True

    def _store_attempt(self, connection: socket.socket) -> None:
        """A kernel may start over, with a new connection. The last one counts."""
        self._writer.empty_part()
        masked = self._masker.in_front_of(self._writer.write)
        with contextlib.suppress(ConnectionError):  # The attempt has crashed, and its kernel will say so.
            for data in iter(lambda: connection.recv(_READ_SIZE), b""):
                if self._lacks_memory:
                    raise CapacityError(_NO_MEMORY)
                masked.write(data)
        masked.flush()

    def _unread_outputs(self) -> list[Any]:
        """What background work has put out since the last cell."""
        outputs = list(map(Redactor(self._secrets).fields, self._sandbox.kernels.transcript.outputs()))
        if cost_of(outputs) <= _MOST_UNREAD_BYTES:
            return outputs
        self._lost.append(Lost(None, "the output of background work", "it was too large"))
        return []
