"""Files in the JSON of a request. These functions block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from kernelexec.backends.http.client import encoded
from kernelexec.backends.protocol import Upload, Uploads
from kernelexec.common.pieces import Body, InBase64
from kernelexec.common.sizes import KIB

_BATCH_BYTES = 512 * KIB  # In base64 it stays below the 1 MiB that nginx takes by default.
_BYTES_FOR_A_NAME = KIB


def with_files(fields: Mapping[str, Any], files: Uploads) -> Body:
    programs = [name for name, file in files.items() if file.executable]
    if programs:
        fields = {**fields, "executable": programs}
    parts: list[bytes | InBase64] = [b'{"files":{']
    for number, (name, file) in enumerate(files.items()):
        parts += [b"," if number else b"", to_json(name), b':"', InBase64(file.read()), b'"']
    other_fields = encoded(fields).removeprefix(b"{")
    return Body(*parts, b"}," if fields else b"}", other_fields)


def in_batches(files: Uploads) -> list[Uploads]:
    """In their order. A large file is a batch by itself."""
    batches: list[Uploads] = []
    batch: dict[str, Upload] = {}
    room = 0
    for name, file in files.items():
        size = file.size() + _BYTES_FOR_A_NAME
        if size > room:
            batch, room = {}, _BATCH_BYTES
            batches.append(batch)
        batch[name] = file
        room -= size
    return batches
