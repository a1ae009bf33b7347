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
_ANY_SIGNATURE = re.compile(
    rb"(?s)(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
)
_SIGNED_TYPES = {f"image/{name}" for name in _ANY_SIGNATURE.groupindex}
_WELL_FORMED = re.compile(r"[a-z0-9.+-]{1,50}/[a-z0-9.+-]{1,100}")


@functools.cache
def _types() -> dict[str, str]:
    # Python's own table, so that the answer does not depend on the host's /etc/mime.types.
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


def type_of_file(name: str, data: bytes) -> str:
    return checked_type(_types().get(os.path.splitext(name)[1].lower(), _UNKNOWN), data)


def checked_type(claimed: str, data: bytes) -> str:
    """By content for the usual pictures, so that `images` never has one that is not what it says."""
    picture = _ANY_SIGNATURE.match(data)
    if picture:
        return f"image/{picture.lastgroup}"
    is_false_picture = claimed in _SIGNED_TYPES or (claimed.startswith("image/") and not data)
    return claimed if _WELL_FORMED.fullmatch(claimed) and not is_false_picture else _UNKNOWN


def ending_for(mime_type: str) -> str:
    if mime_type.endswith("+json"):
        return ".json"
    endings = (ending for ending, known in _types().items() if known == mime_type)
    return _PREFERRED_ENDINGS.get(mime_type) or next(endings, ".bin")
