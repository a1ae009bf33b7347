"""The frame of a snapshot's file. docs/snapshots.md gives the layout. Everything here blocks."""

from __future__ import annotations

import contextlib
import os
import secrets
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from kernelexec.common.json_cost import structure_cost
from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import SnapshotError
from kernelexec.export.entries import Entry
from kernelexec.snapshots import history
from kernelexec.snapshots.manifest import Manifest, check_cost

VERSION = 1
HEADER_SIZE = 64
_MAGIC = b"kernelexec snap\n"
_HEADER = struct.Struct(">16sI44x")  # The magic and the version.
_SIZES = struct.Struct(">QQ")  # Of the history and the manifest.
_END = struct.Struct(">I16s")  # The CRC-32 of all before it, and the magic again.
_ALIGNMENT = 64  # Of each part, as arrays are used where they lie.
_LARGEST_MANIFEST = 64 * MIB
_PIECE_SIZE = MIB


class TooLargeError(SnapshotError):
    pass


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """`what` completes "Cannot ..."."""
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"Cannot {what}: {error.strerror or error}.") from None


def pieces_of(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for offset in range(start, end, _PIECE_SIZE):
        yield file.read(min(_PIECE_SIZE, end - offset))


class Writer:
    """Writes a snapshot to an open file: its parts first, and then `finish`."""

    def __init__(self, file: BinaryIO, limit: int, *, has_checksum: bool = True) -> None:
        """A file that never leaves the host's hands needs no checksum."""
        self.size = 0
        self.limit = limit
        self._file = file
        self._has_checksum = has_checksum
        self._checksum = 0
        self.write(_HEADER.pack(_MAGIC, VERSION))
        self._part_start = (self.size, self._checksum)

    def write(self, data: bytes) -> None:
        if self.size + len(data) > self.limit:
            raise TooLargeError(
                f"The snapshot would be over {size_text(self.limit)}. "
                "Delete large variables or files, or raise max_snapshot_bytes."
            )
        with failing_as("write the snapshot"):
            self._file.write(data)
        self.size += len(data)
        if self._has_checksum:
            self._checksum = zlib.crc32(data, self._checksum)

    def begin_part(self) -> int:
        """Return its offset."""
        self.write(bytes(-self.size % _ALIGNMENT))
        self._part_start = (self.size, self._checksum)
        return self.size

    def empty_part(self) -> None:
        self.size, self._checksum = self._part_start
        with failing_as("write the snapshot"):
            self._file.seek(self.size)
            self._file.truncate()

    def finish(self, manifest: Manifest, entries: Sequence[Entry], variables: dict[str, str]) -> None:
        described = manifest.model_dump_json().encode()
        history_size = 0
        for piece in history.encode(entries, variables):
            history_size += len(piece)
            if history_size > history.MOST_BYTES or len(described) > _LARGEST_MANIFEST:
                raise SnapshotError("The session's notebook, or its list of what is lost, is too large for a snapshot.")
            self.write(piece)
        self.write(described)
        self.write(_SIZES.pack(history_size, len(described)))
        self.write(_END.pack(self._checksum, _MAGIC))
        with failing_as("write the snapshot"):
            self._file.flush()


class Draft:
    """A private file that takes the place of `target` in one step, or else goes without a trace."""

    def __init__(self, target: Path, name: str | None = None) -> None:
        self._target = target
        self.path = target.with_name(name or f".{secrets.token_hex(6)}.snapshot")
        with failing_as(f"write {target}"):
            if target.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            self.file = open(self.path, "w+b", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115

    def commit(self) -> None:
        with failing_as(f"write {self._target}"):
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()
            self.path.replace(self._target)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It tries once more to write what there was no room for.
            self.file.close()
        self.path.unlink(missing_ok=True)


def open_file(path: Path) -> BinaryIO:
    with failing_as(f"read {path}"):
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise OSError(0, "it is not a regular file")
        return path.open("rb")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise SnapshotError(f"The snapshot is over {size_text(limit)}. To open it, raise max_snapshot_bytes.")


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    entries: list[Entry]


def read(file: BinaryIO, limit: int | None = None) -> Contents:
    """Check the whole file, and return what the host needs of it."""
    with failing_as("read the snapshot"):
        size = file.seek(0, os.SEEK_END)
        _check_frame(file, size, limit or size)
        sizes_at = size - _END.size - _SIZES.size
        file.seek(sizes_at)
        history_size, manifest_size = _SIZES.unpack(file.read(_SIZES.size))
        history_at = sizes_at - manifest_size - history_size
        if history_at < HEADER_SIZE or history_size > history.MOST_BYTES or manifest_size > _LARGEST_MANIFEST:
            raise _damaged("its sections have impossible sizes")
        manifest_at = file.seek(history_at + history_size)
        contents = _parsed(file.read(manifest_size), pieces_of(file, history_at, manifest_at))
    if contents.manifest.end_of_parts > history_at:
        raise _damaged("a part lies outside the file")
    return contents


def _check_frame(file: BinaryIO, size: int, limit: int) -> None:
    file.seek(0)
    header = file.read(HEADER_SIZE)
    if not header or not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise SnapshotError("This is not a snapshot: it does not start as those from `session.save` do.")
    if size < HEADER_SIZE + _SIZES.size + _END.size:
        raise _damaged("it is cut short")
    _, version = _HEADER.unpack(header)
    if version != VERSION:
        raise SnapshotError(
            f"The snapshot has format version {version}, and this kernelexec reads version {VERSION}. "
            "Upgrade kernelexec, unless the file is damaged."
        )
    check_size(size, limit)
    file.seek(size - _END.size)
    expected, magic = _END.unpack(file.read(_END.size))
    if magic != _MAGIC:
        raise _damaged("it is cut short, or its end has been changed")
    checksum = 0
    for piece in pieces_of(file, 0, size - _END.size):
        checksum = zlib.crc32(piece, checksum)
    if checksum != expected:
        raise _damaged("its checksum is wrong")


def _parsed(manifest: bytes, notebook: Iterator[bytes]) -> Contents:
    try:
        check_cost(structure_cost(manifest), "its manifest")
        return Contents(Manifest.model_validate_json(manifest), history.decode(notebook))
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
        raise _damaged(f"{'.'.join(map(str, problem['loc'])):.200} is not valid ({problem['msg']:.200})") from None
    except ValueError as error:
        raise _damaged(str(error)) from None


def _damaged(how: str) -> SnapshotError:
    return SnapshotError(f"The snapshot is damaged: {how}. Use another copy, or save the session again.")
