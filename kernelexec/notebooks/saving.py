"""Saves the files that a session's cells write, where no workdir keeps them."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kernelexec.api.blocking import Session
from kernelexec.config import Settings
from kernelexec.result import Attachment, Result, Status

DEFAULT_FOLDER = Path("kernelexec-output")


def limits_for_every_file(settings: Settings) -> dict[str, Any]:
    """Limits on attachments that leave no file of the workspace out, unless the user has set others."""
    if settings.workdir:
        return {}
    wanted = {"max_attachments": settings.max_files, "max_attachment_bytes": settings.disk}
    return {
        name: max(limit, getattr(settings, name))
        for name, limit in wanted.items()
        if name not in settings.model_fields_set
    }


def unsaved(result: Result, workdir: Path | None) -> list[Attachment]:
    """The attachments that are not in `workdir` already."""
    return [attachment for attachment in result.attachments if not (workdir and attachment.origin == "workspace")]


def may_lack_a_file(result: Result) -> bool:
    """Only Python has a kind of error for that. In R and Bash, any failure could be one."""
    if result.status != Status.ERROR or result.error is None:
        return False
    return result.language != "python" or result.error.name in ("FileNotFoundError", "OSError", "IOException")


class FileSaver:
    """Keeps a copy of each file. A copy that someone else has changed is never replaced or removed."""

    def __init__(self, folder: Path, copies: Mapping[str, Path] | None = None, workdir: Path | None = None) -> None:
        self.copies = dict(copies or {})  # By the attachment's name.
        self._folder = folder
        self._workdir = workdir
        self._in_workspace = set(self.copies)
        self._stamps = {path: _stamp(path) for path in self.copies.values()}

    def save(self, result: Result) -> None:
        """What was displayed is in the notebook, and is not saved."""
        for attachment in unsaved(result, self._workdir):
            if attachment.origin != "display":
                self._save(attachment)

    def _save(self, attachment: Attachment) -> None:
        earlier = self.copies.get(attachment.name)
        path = attachment.save(self._folder)
        if earlier and earlier != path and self._is_as_saved(earlier):
            path = path.replace(earlier)
        self.copies[attachment.name] = path
        self._stamps[path] = _stamp(path)
        if attachment.origin == "workspace":
            self._in_workspace.add(attachment.name)

    def _is_as_saved(self, path: Path) -> bool:
        return self._stamps[path] == _stamp(path)

    def follow_deletions(self, session: Session) -> None:
        deleted = self._in_workspace - session.list_files().keys() if self._in_workspace else set()
        self._in_workspace -= deleted
        for path in map(self.copies.pop, deleted):
            if self._is_as_saved(path):
                path.unlink()

    def catch_up(self, session: Session, inputs: Collection[str] = ()) -> None:
        """Take in what no result has shown: the files of an interrupted cell, or a write to a memory map.

        `inputs` are the files that the session was given. They are saved only once they are known to have changed.
        """
        if self._workdir:
            return
        self.follow_deletions(session)
        for name in session.list_files():
            copy = self.copies.get(name)
            if "__pycache__/" in name or (copy is None and name in inputs):
                continue
            if copy and not self._is_as_saved(copy):
                continue
            data = session.download(name)
            if copy is None or copy.read_bytes() != data:
                self._save(Attachment(name, "", data, executable=bool(copy and os.access(copy, os.X_OK))))

    def save_at_end(self, session: Session, inputs: Collection[str] = ()) -> None:
        """Open files are written out first."""
        changed = session.finish()
        self.catch_up(session, set(inputs) - set(changed))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        info = path.lstat()
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns
