"""Checks the files that a caller hands over, before anything starts."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

from kernelexec.backends.protocol import Upload, Uploads
from kernelexec.common.names import check_name
from kernelexec.common.sizes import MIB
from kernelexec.common.threads import in_thread
from kernelexec.errors import InputError
from kernelexec.export.entries import InputFile

_T = TypeVar("_T")
# What a notebook embeds of one file, and of one upload.
_LARGEST_EMBEDDED, _MOST_EMBEDDED = 5 * MIB, 20 * MIB
# A string in a mapping is the file's text. A host file is named by a Path, or by being in a list.
Files = Mapping[str, bytes | str | os.PathLike[str] | Upload] | Iterable[str | os.PathLike[str]]


def check_files(files: Files | None) -> dict[str, Upload]:
    uploads: dict[str, Upload] = {}
    if files is None:
        return uploads
    for given_name, source in _named(files):
        for name, upload in _uploads(check_name(given_name), source):
            if name in uploads:
                raise InputError(f"Two files would both be {name!r} in the workspace.")
            uploads[name] = upload
    folders = {str(parent) for name in uploads if "/" in name for parent in PurePosixPath(name).parents}
    clashes = folders & uploads.keys()
    if clashes:
        raise InputError(f"{min(clashes)!r} cannot be both a file and a folder.")
    return uploads


def checked_path(path: object) -> Path:
    """Of a snapshot. It is made absolute now, as it may be opened later."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError(f"A snapshot is named by its path, not by {type(path).__name__} or with a NUL character.")
    return Path(os.path.realpath(path))


def _named(files: Any) -> Iterable[tuple[str, object]]:
    if isinstance(files, Mapping):
        return files.items()
    listed = [files] if isinstance(files, str | os.PathLike) else files or ()
    try:
        paths = [Path(path).absolute() for path in listed]
    except TypeError:
        raise InputError("files takes {name: bytes, text or Path}, or a list of paths.") from None
    return [(path.name, path) for path in paths]


def _uploads(name: str, source: object) -> Iterator[tuple[str, Upload]]:
    if isinstance(source, Upload):
        yield name, source
    elif isinstance(source, str):
        yield name, Upload(source.encode(errors="replace"))
    elif isinstance(source, bytes | bytearray | memoryview):
        yield name, Upload(bytes(source))
    elif not isinstance(source, os.PathLike):
        raise InputError(f"The file {name!r} must be bytes, text or a Path, not {type(source).__name__}.")
    elif os.path.isdir(source):
        yield from _folder_uploads(name, Path(source).absolute())
    elif os.path.isfile(source) and os.access(source, os.R_OK):
        yield name, _host_file(Path(source).absolute())
    else:
        raise InputError(f"Cannot read {source}: it is missing, closed to this user, or not a regular file.")


def _folder_uploads(name: str, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Upload]]:
    """A link becomes a copy of what it leads to. `above` has the real paths of the folders on the way here."""
    above = (*above, folder.resolve())
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"Cannot read {folder}: it is closed to this user.")
    for path in sorted(folder.iterdir()):
        real_path = Path(os.path.realpath(path))
        # Or a folder that someone else made could bring in any of the host's files.
        if not real_path.is_relative_to(above[0]):
            raise InputError(f"{path} is a link that leads out of {above[0]}. Name the files that you want one by one.")
        if real_path.is_file():
            yield check_name(f"{name}/{path.name}"), _host_file(real_path)
        elif not real_path.is_dir():
            raise InputError(f"{path} is not a regular file. Name the files that you want one by one.")
        elif real_path not in above:  # A link back up would add nothing, without end.
            yield from _folder_uploads(f"{name}/{path.name}", path, above)


def _host_file(path: Path) -> Upload:
    return Upload(path, executable=bool(path.stat().st_mode & stat.S_IXUSR))


async def while_describing(work: Awaitable[_T], uploads: Uploads) -> tuple[_T, list[InputFile]]:
    """Do `work`, and meanwhile find what a notebook needs to know of the files."""
    if not uploads:
        return await work, []
    describing = in_thread(_describe, uploads)
    try:
        return await work, await describing
    finally:
        describing.cancel()  # If the work failed, its error is the one to report.


def _describe(uploads: Uploads) -> list[InputFile]:
    files = []
    room = _MOST_EMBEDDED
    for name, upload in uploads.items():
        size = upload.size()
        data = None
        if size <= min(_LARGEST_EMBEDDED, room):
            data = upload.read()
            room -= size
        digest = _digest(upload if data is None else Upload(data))
        files.append(InputFile(name, size, digest, data, upload.executable))
    return files


def _digest(upload: Upload) -> str:
    if not isinstance(upload.source, Path):  # `file_digest` would copy it all.
        return hashlib.sha256(upload.source).hexdigest()
    with upload.open() as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
