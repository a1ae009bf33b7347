"""A cell's attachments: the pictures that it displayed, and the files that it made or changed."""

from __future__ import annotations

import base64
import binascii
import contextlib
import functools
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ..config import Settings, size_text
from ..errors import InputError
from ..result import Attachment, Output, check_name
from ..sandbox.runtime import Files, Stamp

_PICTURES = {
    "image/png": "png",
    "image/jpeg": "jpg",
    "image/gif": "gif",
    "image/webp": "webp",
    "image/svg+xml": "svg",
}
_PLOT_FILE = re.compile(r"(?i).*\.(png|jpe?g|gif|webp|svg|pdf)", re.DOTALL)
# Where a display's other forms are ignored, a plotly figure is kept as a page.
_PLOTLY = "application/vnd.plotly.v1+json"
_NAMES_SHOWN = 10


@functools.cache
def _types() -> dict[str, str]:
    # Python's own table, so that the answer does not depend on the host's /etc/mime.types.
    office = "application/vnd.openxmlformats-officedocument"
    return mimetypes.MimeTypes().types_map[True] | {
        ".webp": "image/webp", ".md": "text/markdown", ".parquet": "application/vnd.apache.parquet",
        ".xlsx": f"{office}.spreadsheetml.sheet", ".docx": f"{office}.wordprocessingml.document",
        ".gz": "application/gzip", ".jsonl": "application/jsonl", ".r": "text/plain", ".log": "text/plain",
    }  # fmt: skip


def _mime_type(name: str, data: bytes) -> str:
    """By content for the usual pictures, so that `images` never has one that is not what it says."""
    starts = {
        b"\x89PNG\r\n": "image/png",
        b"\xff\xd8\xff": "image/jpeg",
        b"GIF87a": "image/gif",
        b"GIF89a": "image/gif",
    }
    found = next((kind for start, kind in starts.items() if data.startswith(start)), None)
    named = _types().get(PurePosixPath(name).suffix.lower())
    return (
        found
        or (named if data and named not in starts.values() else None)
        or (named if named and not named.startswith("image/") else "application/octet-stream")
    )


def snapshot(files: Files) -> dict[str, Stamp]:
    """The files that could become attachments, by their path in the sandbox."""
    work = {f"work/{name}": stamp for name, stamp in files.scan("work").items() if "__pycache__/" not in name}
    return work | {
        f"tmp/{name}": stamp for name, stamp in files.scan("tmp").items() if _PLOT_FILE.fullmatch(name)
    }


def _displayed(outputs: list[Output]) -> Iterator[tuple[Output, str, str, bytes]]:
    for output in outputs:
        data = output.get("data", {})
        if kind := next((kind for kind in _PICTURES if kind in data), None):
            with contextlib.suppress(binascii.Error, ValueError):
                content = data[kind].encode() if kind == "image/svg+xml" else base64.b64decode(data[kind])
                yield output, kind, _PICTURES[kind], content
        elif _PLOTLY in data and "text/html" in data:
            yield output, "text/html", "html", data["text/html"].encode()


@dataclass
class Collected:
    attachments: list[Attachment] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # Each display's attachment, by the output's id.
    notice: str | None = None


def collect(
    files: Files, changed: dict[str, Stamp], taken: set[str], settings: Settings, outputs: list[Output]
) -> Collected:
    """`taken` has the names of all the workspace's files, which no other attachment may be given."""
    collected, left_out = Collected(), []
    bytes_left, count_left = int(settings.max_attachment_bytes), settings.max_attachments
    displays = list(_displayed(outputs))
    shown_sizes = {len(content) for *_, content in displays}

    def admit(name: str, size: int) -> bool:
        nonlocal bytes_left, count_left
        if fits := size <= bytes_left and count_left > 0:
            bytes_left, count_left = bytes_left - size, count_left - 1
        else:
            left_out.append(f"{name!r} ({size_text(size)})")
        return fits

    def free(stem: str, suffix: str) -> str:
        while f"{stem}{suffix}" in taken:
            stem += "_"
        return f"{stem}{suffix}"

    saved: dict[str, Attachment] = {}

    def read(path: str) -> None:
        size = changed[path].size
        try:
            name = check_name(path.removeprefix("work/"))
            if path.startswith("tmp/"):
                name = free(name.removesuffix(PurePosixPath(name).suffix), PurePosixPath(name).suffix)
            if admit(name, size):
                data = files.read(path, size)
                saved[path] = Attachment(name, _mime_type(name, data), data)
        except (InputError, OSError):
            left_out.append(f"{path.removeprefix('work/')[:100]!a} (unreadable)")

    # What was displayed comes first, with the files that may be the same pictures. Then small before large.
    paths = sorted(changed, key=lambda path: changed[path].size)
    for path in paths:
        if changed[path].size in shown_sizes:
            read(path)
    twins = {attachment.data: path for path, attachment in saved.items()}
    for number, (output, kind, suffix, content) in enumerate(displays, 1):
        if (twin := twins.get(content)) is not None:
            collected.names[id(output)] = saved[twin].name
            if all(attachment is not saved[twin] for attachment in collected.attachments):
                collected.attachments.append(saved[twin])
        elif admit(name := free(f"figure-{number}", f".{suffix}"), len(content)):
            collected.names[id(output)] = name
            collected.attachments.append(Attachment(name, kind, content))
    for path in paths:
        if changed[path].size not in shown_sizes:
            read(path)
    placed = set(map(id, collected.attachments))
    collected.attachments += [
        saved[path] for path in sorted(saved, key=_natural) if id(saved[path]) not in placed
    ]
    if left_out:
        more = f" and {len(left_out) - _NAMES_SHOWN:,} more" if len(left_out) > _NAMES_SHOWN else ""
        collected.notice = (
            f"Attachments left out: {', '.join(left_out[:_NAMES_SHOWN])}{more}. The limits are "
            f"max_attachments={settings.max_attachments} and "
            f"max_attachment_bytes={size_text(settings.max_attachment_bytes)}."
        )
    return collected


def _natural(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path)
