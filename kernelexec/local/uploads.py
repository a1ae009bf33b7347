"""Puts a caller's files in a workspace."""

from __future__ import annotations

import errno

from ..config import Settings, size_text
from ..contract import Uploads
from ..errors import InputError
from .changes import Changes


def check_room(uploads: Uploads, settings: Settings) -> None:
    size = sum(upload.size() for upload in uploads.values())
    if size > min(settings.disk, settings.memory) or len(uploads) > settings.max_files:
        raise InputError(f"The {len(uploads):,} files take {size_text(size)}. {_advice(settings)}")


def put_all(files: Changes, uploads: Uploads, settings: Settings) -> None:
    check_room(uploads, settings)
    for name, upload in uploads.items():
        try:
            with upload.open() as content:
                files.put(f"work/{name}", content, 0o755 if upload.executable else 0o644)
        except OSError as error:
            advice = _advice(settings) if error.errno == errno.ENOSPC else ""
            raise InputError(
                f"Cannot put {name!r} in the workspace: {error.strerror}. {advice}".strip()
            ) from None


def _advice(settings: Settings) -> str:
    return (
        f"The workspace holds {size_text(min(settings.disk, settings.memory))} in {settings.max_files:,} files. "
        "Raise disk, memory or max_files, or show a folder with mounts=."
    )
