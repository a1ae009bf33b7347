"""MIME types and the endings of file names."""

from __future__ import annotations

import functools
import mimetypes
import os
import re

_UNKNOWN = "application/octet-stream"
_OFFICE = "application/vnd.openxmlformats-officedocument"
_MORE_TYPES = {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".wav": "audio/wav",
    ".gz": "application/gzip",
    ".ipynb": "application/x-ipynb+json",
    ".jsonl": "application/jsonl",
    ".parquet": "application/vnd.apache.parquet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".md": "text/markdown",
    ".log": "text/plain",
    ".r": "text/plain",
    ".webp": "image/webp",
}
_PREFERRED_ENDINGS = {"audio/x-wav": ".wav", "audio/mp3": ".mp3", "image/jpg": ".jpg", "text/plain": ".txt"}
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"(?s)RIFF....WEBP"),
}


@functools.cache
def _types() -> dict[str, str]:
    # Python's own table, so that the answer does not depend on the host's /etc/mime.types.
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


def type_of_file(name: str, data: bytes) -> str:
    return checked_type(_types().get(os.path.splitext(name)[1].lower(), _UNKNOWN), data)


def checked_type(claimed: str, data: bytes) -> str:
    """By content for the usual pictures, so that `images` never has one that is not what it says."""
    for mime_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return mime_type
    is_false_picture = claimed in _SIGNATURES or (claimed.startswith("image/") and not data)
    is_well_formed = re.fullmatch(r"[a-z0-9.+-]{1,50}/[a-z0-9.+-]{1,100}", claimed)
    return claimed if is_well_formed and not is_false_picture else _UNKNOWN


def ending_for(mime_type: str) -> str:
    if mime_type.endswith("+json"):
        return ".json"
    endings = (ending for ending, known in _types().items() if known == mime_type)
    return _PREFERRED_ENDINGS.get(mime_type) or next(endings, ".bin")
