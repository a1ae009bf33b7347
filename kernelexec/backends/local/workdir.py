"""A workspace that is a folder of the host. Others may change it too, and it may be very large."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import stat
import time
from pathlib import Path

from kernelexec.backends.local.workspace import Workspace
from kernelexec.backends.protocol import Upload, Uploads
from kernelexec.common.telemetry import ignoring
from kernelexec.config import Settings
from kernelexec.sandbox.janitor import Janitor
from kernelexec.sandbox.protocol import Files

_log = logging.getLogger(__name__)
_CLOCK_REALTIME_COARSE = 5  # The clock of file times. Python has no name for it.
_POLL_SECONDS = 0.001


class CellFileSweeper:
    """Removes one runtime's cell files from the folder, if the host is killed before it has removed them."""

    def __init__(self, folder: Path) -> None:
        self._token = secrets.token_hex(4)
        pattern = f".cell_*_????{self._token}*"
        self._janitor = Janitor([], ["find", str(folder), "-maxdepth", "1", "-name", pattern, "-delete"])

    def new_tag(self) -> str:
        """For the names of one sandbox's cell files, as other sandboxes share the folder."""
        return self._token + secrets.token_hex(4)

    def close(self) -> None:
        self._janitor.sweep()


class HostWorkspace(Workspace):
    """A cell's files are those that changed while it ran. That takes one scan, and no memory of the rest."""

    def __init__(self, files: Files, settings: Settings, folder: Path, tag: str) -> None:
        super().__init__(files, settings)
        self.cell_file_tag = tag
        self._folder = folder
        self._cell_file: Path | None = None

    @property
    def may_have_files(self) -> bool:
        return True

    def upload(self, uploads: Uploads) -> None:
        super().upload({name: upload for name, upload in uploads.items() if not self._is_in_place(name, upload)})

    def _is_in_place(self, name: str, upload: Upload) -> bool:
        target = self._folder / name
        return isinstance(upload.source, Path) and os.path.exists(target) and target.samefile(upload.source)

    def _mode_for(self, name: str, upload: Upload) -> int:
        """Others can look into this folder, so what was private stays so."""
        target = self._folder / name
        model = target if os.path.isfile(target) and not target.is_symlink() else upload.source
        if not isinstance(model, Path):
            return super()._mode_for(name, upload)
        return model.stat().st_mode & 0o777 | (stat.S_IXUSR if upload.executable else 0)

    async def before_cell(self, file_name: str) -> None:
        await super().before_cell(file_name)
        self._cell_file = self._folder / file_name
        self._since_ns = time.time_ns()
        while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < self._since_ns:
            await asyncio.sleep(_POLL_SECONDS)
            self._since_ns = min(self._since_ns, time.time_ns())  # The clock may have been set back.

    def after_cell(self) -> None:
        if self._cell_file:
            with ignoring(OSError, _log, "removing a cell's file"):
                self._cell_file.unlink(missing_ok=True)
