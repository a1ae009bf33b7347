"""The files of a Jupyter kernel that has no workdir: saved as cells write them, and put back after a restart."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from platformdirs import user_state_path

from kernelexec.api.blocking import Session
from kernelexec.common.text import listed
from kernelexec.notebooks.saving import DEFAULT_FOLDER, FileSaver, may_lack_a_file
from kernelexec.result import Result

_PATHS_SHOWN = 5
_HINT = (
    "The notebook's folder is not visible to this kernel. If the cell needs a file there, install the kernels again "
    "with `kernelexec install-kernels --workdir`, or run the notebook with `kernelexec replay --file`."
)


class KernelFiles:
    def __init__(self, connection: bytes) -> None:
        """`connection` tells this kernel from others. Jupyter keeps it over a restart, which is a new process."""
        self._record = user_state_path("kernelexec") / "kernels" / hashlib.sha256(connection).hexdigest()[:32]
        earlier = json.loads(self._record.read_text()) if self._record.exists() else {}
        copies = {name: Path(path) for name, path in earlier.items()}
        self.from_before_restart = {name: path for name, path in copies.items() if path.is_file()}
        self._saver = FileSaver(DEFAULT_FOLDER.absolute(), self.from_before_restart)
        self._has_hinted = False

    def save(self, session: Session, result: Result | None) -> str | None:
        """Return what the user is to be told. A cell that was interrupted has no `result`."""
        earlier = set(self._saver.copies.values())
        try:
            if result is None:
                self._saver.catch_up(session)
            else:
                self._saver.save(result)
                self._saver.follow_deletions(session)
            self._write_record()
        except OSError as error:
            return f"The cell's files could not be saved, and will end with this kernel: {error}"
        new_paths = [repr(os.path.relpath(path)) for path in self._saver.copies.values() if path not in earlier]
        return f"Saved {listed(new_paths, _PATHS_SHOWN)}" if new_paths else None

    def hint_for(self, result: Result) -> str | None:
        """In R and Bash, where it is a guess, it is given once."""
        if not may_lack_a_file(result) or (self._has_hinted and result.language != "python"):
            return None
        self._has_hinted = True
        return _HINT

    def _write_record(self) -> None:
        if not self._saver.copies and not self._record.exists():
            return
        self._record.parent.mkdir(parents=True, exist_ok=True)
        draft = self._record.with_suffix(".draft")
        draft.write_text(json.dumps({name: str(path) for name, path in self._saver.copies.items()}))
        draft.replace(self._record)

    def end(self, session: Session, *, restart: bool) -> None:
        """The saved files stay in any case."""
        self._saver.save_at_end(session)
        if restart:
            self._write_record()
        else:
            self._record.unlink(missing_ok=True)
