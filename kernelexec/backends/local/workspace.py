"""A claimed sandbox's files: putting them in, getting them out, and telling which ones a cell has changed."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import time
from collections.abc import Iterator

from kernelexec.backends.protocol import Upload, Uploads
from kernelexec.common.names import readable_names
from kernelexec.common.sizes import size_text
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import InputError, MissingFileError
from kernelexec.execution.attachments import WORKSPACE, scan_sandbox, scan_workspace
from kernelexec.sandbox.protocol import Files, Stamp

_FILE_TIME_TICK_SECONDS = 0.01


def check_room(uploads: Uploads, settings: Settings) -> None:
    if settings.workdir or not uploads:
        return
    size = sum(upload.size() for upload in uploads.values())
    if size > settings.room_for_files or len(uploads) > settings.max_files:
        raise InputError(f"The {len(uploads):,} files take {size_text(size)}. {_advice_on_room(settings)}")


def memory_for(uploads: Uploads, settings: Settings) -> int:
    return 0 if settings.workdir else sum(upload.size() for upload in uploads.values())


def _advice_on_room(settings: Settings) -> str:
    return (
        f"The workspace holds {size_text(settings.room_for_files)} in {settings.max_files:,} files. "
        "Raise disk, memory or max_files, or show a folder with mounts=."
    )


@contextlib.contextmanager
def _as_missing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise MissingFileError(f"The workspace has no regular file {name!r}.") from None


class Workspace:
    """Changes are told by the files' stamps, and never by their content. The plain methods block."""

    cell_file_tag = ""  # Goes into the names of the cells' files.

    def __init__(self, files: Files, settings: Settings) -> None:
        self.files = files
        self._settings = settings
        self._stamps: dict[str, Stamp] = {}
        self._next_tick_at = 0.0
        self._since_ns = 0  # Files of the workspace that last changed before this are passed over.

    def upload(self, uploads: Uploads) -> None:
        check_room(uploads, self._settings)
        for name, upload in uploads.items():
            path = WORKSPACE + name
            try:
                with upload.open() as content:
                    # With its stamp noted, the file is not taken for a cell's doing.
                    self._stamps[path] = self.files.put(path, content, self._mode_for(name, upload))
            except OSError as error:
                advice = f" {_advice_on_room(self._settings)}" if error.errno == errno.ENOSPC else ""
                raise InputError(f"Cannot put {name!r} in the workspace: {error.strerror}.{advice}") from None

    def _mode_for(self, name: str, upload: Upload) -> int:
        return 0o755 if upload.executable else 0o644

    def download(self, name: str, room: int) -> bytes | int:
        """The file's content. If that is over `room`, which the host's memory can take, only its size."""
        limit = self._settings.disk
        with _as_missing(name):
            path = WORKSPACE + self._stored_name(name)
            size = self.files.size(path)
        if size > limit:  # Only a sparse file can be, or one in a workdir.
            raise InputError(f"{name!r} is larger than the disk limit of {size_text(limit)}.")
        if size > room:
            return size
        with _as_missing(name):
            return self.files.read(path, limit)

    def _stored_name(self, name: str) -> str:
        """The file that goes by `name`, which may stand for one that is not UTF-8."""
        renamed = readable_names(scan_workspace(self.files)) if "%" in name else {}
        return next((stored for stored, readable in renamed.items() if readable == name), name)

    def sizes(self) -> dict[str, int]:
        stamps = scan_workspace(self.files)
        renamed = readable_names(stamps)
        return dict(sorted((renamed.get(name, name), stamp.size) for name, stamp in stamps.items()))

    @property
    def known_names(self) -> set[str]:
        """The workspace's files, as of the last cell or upload."""
        return {path.removeprefix(WORKSPACE) for path in self._stamps if path.startswith(WORKSPACE)}

    @property
    def may_have_files(self) -> bool:
        return any(path.startswith(WORKSPACE) for path in self._stamps)

    def put_stdin(self, data: bytes) -> None:
        try:
            self.files.put("run/stdin", io.BytesIO(data), 0o644)
        except OSError as error:
            raise InputError(f"Cannot give the cell its stdin: {error.strerror}.") from None

    async def before_cell(self, file_name: str) -> None:
        """File times move in ticks, so a change in the same tick as the last one would go unseen."""
        seconds = self._next_tick_at - time.monotonic()
        if seconds > 0:
            await asyncio.sleep(seconds)

    def after_cell(self) -> None:
        """The cell's file stays for its background jobs, until the next cell's takes its place."""

    async def changes_since_last_cell(self) -> dict[str, Stamp]:
        return self._scan_for_changes() if self.files.are_few() else await in_thread(self._scan_for_changes)

    async def take_stock(self) -> None:
        """The files as they are now are no cell's doing."""
        await self.changes_since_last_cell()

    async def names_changed_since_last_cell(self) -> list[str]:
        changed = await self.changes_since_last_cell()
        renamed = readable_names(self.known_names)
        names = [path.removeprefix(WORKSPACE) for path in changed if path.startswith(WORKSPACE)]
        return sorted(renamed.get(name, name) for name in names)

    def _scan_for_changes(self) -> dict[str, Stamp]:
        before = self._stamps
        self._stamps = scan_sandbox(self.files, self._since_ns)
        changed = {path: stamp for path, stamp in self._stamps.items() if before.get(path) != stamp}
        if changed:
            # The stamps are a cell's word, so any time at all must give a short wait.
            latest_ns = min(max(0, *(stamp.changed_ns for stamp in changed.values())), time.time_ns())
            age_seconds = time.time() - latest_ns / 1e9
            self._next_tick_at = time.monotonic() + _FILE_TIME_TICK_SECONDS - age_seconds
        return changed
