"""Checks the code and files that a caller hands over, before anything starts."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from .config import MIB, size_text
from .contract import Upload, Uploads
from .errors import InputError
from .names import check_name
from .result import Input

MAX_CODE_BYTES = 8 * MIB
MAX_EMBEDDED_BYTES = 5 * MIB
# A string in a mapping is the file's text. A host file is named by a Path, or by being in a list.
Files = Mapping[str, bytes | str | os.PathLike[str] | Upload] | Iterable[str | os.PathLike[str]]


def check_code(code: object) -> str:
    if not isinstance(code, str):
        raise InputError(f"The code must be text, not {type(code).__name__}.")
    try:
        too_long = len(code) > MAX_CODE_BYTES or len(code.encode()) > MAX_CODE_BYTES
    except UnicodeEncodeError as error:
        raise InputError(f"The code has half a surrogate pair at character {error.start}.") from None
    if too_long:
        raise InputError(f"The code is over {size_text(MAX_CODE_BYTES)}. Pass data with files= instead.")
    return code.removeprefix("\ufeff").replace("\r\n", "\n")


def _named(files: Any) -> Iterable[tuple[str, object]]:
    if isinstance(files, Mapping):
        return files.items()
    try:
        paths = [
            Path(path).absolute()
            for path in ([files] if isinstance(files, str | os.PathLike) else files or ())
        ]
    except TypeError:
        raise InputError("files takes {name: bytes, text or Path}, or a list of paths.") from None
    return [(path.name, path) for path in paths]


def check_files(files: Files | None) -> dict[str, Upload]:
    checked: dict[str, Upload] = {}
    for name, source in _named(files):
        for path, content in _expanded(check_name(name), source):
            if path in checked:
                raise InputError(f"Two files would both be {path!r} in the workspace.")
            checked[path] = content
    if clash := checked.keys() & {
        str(parent) for name in checked if "/" in name for parent in PurePosixPath(name).parents
    }:
        raise InputError(f"{min(clash)!r} cannot be both a file and a folder.")
    return checked


def _expanded(name: str, source: object) -> Iterable[tuple[str, Upload]]:
    if isinstance(source, Upload):
        return [(name, source)]
    if isinstance(source, str):
        return [(name, Upload(source.encode(errors="replace")))]
    if isinstance(source, bytes | bytearray | memoryview):
        return [(name, Upload(bytes(source)))]
    if not isinstance(source, os.PathLike):
        raise InputError(f"The file {name!r} must be bytes, text or a Path, not {type(source).__name__}.")
    path = Path(source).absolute()
    if path.is_dir():
        # A link inside a folder could lead anywhere on the host, so only named files are followed.
        inside = [file for file in sorted(path.rglob("*")) if not file.is_dir() or file.is_symlink()]
        if odd := next((file for file in inside if file.is_symlink() or not file.is_file()), None):
            raise InputError(f"{odd} is not a regular file. Name the files that you want one by one.")
        return [(check_name(f"{name}/{file.relative_to(path)}"), _host_file(file)) for file in inside]
    if not path.is_file() or not os.access(path, os.R_OK):
        raise InputError(f"Cannot read {source}: it is missing, closed to this user, or not a regular file.")
    return [(name, _host_file(path))]


def _host_file(path: Path) -> Upload:
    return Upload(path, executable=bool(path.stat().st_mode & stat.S_IXUSR))


def describe(uploads: Uploads) -> list[Input]:
    """What a notebook needs to know of the files. This blocks."""
    inputs = []
    room = 4 * MAX_EMBEDDED_BYTES
    for name, upload in uploads.items():
        size = upload.size()
        data = None
        if size <= min(MAX_EMBEDDED_BYTES, room):
            data = upload.read()
            room -= size
        with upload.open() if data is None else io.BytesIO(data) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        inputs.append(Input(name, size, digest, data, upload.executable))
    return inputs
