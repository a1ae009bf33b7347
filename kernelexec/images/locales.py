"""Takes one locale out of glibc's archive of them all, which at 220 MB is too large to keep."""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

# The layout is that of glibc's locale/locarchive.h. LC_ALL has a slot, and no data.
_CATEGORIES = (
    "LC_CTYPE", "LC_NUMERIC", "LC_TIME", "LC_COLLATE", "LC_MONETARY", "LC_MESSAGES/SYS_LC_MESSAGES", None,
    "LC_PAPER", "LC_NAME", "LC_ADDRESS", "LC_TELEPHONE", "LC_MEASUREMENT", "LC_IDENTIFICATION",
)  # fmt: skip
_HEADER = struct.Struct("=8xI4xI")  # Where the table of names is, and its number of slots.
_NAME_SLOT = struct.Struct("=4xII")  # Where a name is, and where its record is.
_RECORD = struct.Struct(f"=4x{2 * len(_CATEGORIES)}I")  # Where each category is, and its length.


def extract_locale(archive: Path, name: str, folder: Path) -> None:
    """Write the locale `name` as the files that glibc looks for in `folder`."""
    with archive.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        places = _RECORD.unpack_from(data, _record_offset(data, name))
        for category, start, length in zip(_CATEGORIES, places[::2], places[1::2], strict=True):
            if category:
                (folder / category).parent.mkdir(parents=True, exist_ok=True)
                (folder / category).write_bytes(data[start : start + length])


def _record_offset(data: mmap.mmap, name: str) -> int:
    wanted = name.encode() + b"\0"
    table, slots = _HEADER.unpack_from(data)
    for name_offset, record_offset in _NAME_SLOT.iter_unpack(data[table : table + slots * _NAME_SLOT.size]):
        if data[name_offset : name_offset + len(wanted)] == wanted:
            return int(record_offset)
    raise FileNotFoundError(f"glibc's locale archive has no {name}")
