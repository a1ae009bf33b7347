"""The names of a workspace's files: checked, made readable, made safe to save, and put in order."""

from __future__ import annotations

import itertools
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from kernelexec.common.languages import LANGUAGES
from kernelexec.errors import InputError

LONGEST_NAME = 1024  # Characters, for a whole path.
_LONGEST_PART = 255  # Bytes.
_CELL_SUFFIXES = "|".join(re.escape(language.suffixes[0]) for language in LANGUAGES.values())
_CELL_FILE = re.compile(rf"\.cell_\d+_[0-9a-f]{{4}}([0-9a-f]{{16}})?({_CELL_SUFFIXES})")
_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")  # How Python keeps a byte that is not UTF-8.
# What Windows reads as a folder, a drive, a stream or a device, or refuses, or drops from the end.
_UNPORTABLE = re.compile(r'[\\:*?"<>|\x00-\x1f]|[. ]\Z')
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)")


def check_name(name: object) -> str:
    """Return `name` as a plain path below the workspace, or refuse it."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if isinstance(text, str) and "\0" not in text and not _UNDECODED_BYTE.search(text):
        text = text.removeprefix("/work/" if text.startswith("/work/") else "/mnt/data/")
        parts = [part for part in text.split("/") if part != "."]
        fits = len(text) <= LONGEST_NAME and all(len(part.encode()) <= _LONGEST_PART for part in parts)
        if parts and fits and "" not in parts and ".." not in parts:
            return "/".join(parts)
    raise InputError(
        f"{name!r:.200} is not a file name in the workspace. Use a relative path such as 'data/in.csv', "
        "without '..', of at most 255 bytes a part and 1,024 characters in all."
    )


def cell_file_name(code: str, number: int, suffix: str, tag: str = "") -> str:
    """The checksum keeps it apart from another cell's file, which may come out of an archive."""
    return f".cell_{number}_{zlib.crc32(code.encode()) & 0xFFFF:04x}{tag}{suffix}"


def cell_files_among(names: Iterable[str]) -> list[str]:
    return list(filter(_CELL_FILE.fullmatch, names))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def free_name(name: str, taken: Collection[str]) -> str:
    suffix = PurePosixPath(name).suffix
    while name in taken:
        name = f"{name.removesuffix(suffix)}_{suffix}"
    return name


def readable_names(names: Collection[str]) -> dict[str, str]:
    """New names for those that are not UTF-8, with each stray byte spelled like `%E9`."""
    undecoded = sorted(filter(_UNDECODED_BYTE.search, itertools.filterfalse(str.isascii, names)))
    taken = set(names) if undecoded else set()
    renamed = {}
    for name in undecoded:
        spelled = _UNDECODED_BYTE.sub(lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)
        renamed[name] = free_name("/".join(map(_shortened, spelled.split("/"))), taken)
        taken.add(renamed[name])
    return renamed


def _shortened(part: str) -> str:
    """The end of a part that is too long, with room left for `free_name`."""
    if len(part.encode()) <= _LONGEST_PART:
        return part
    return part.encode()[-200:].decode(errors="ignore")


def portable_part(part: str) -> str:
    """One part of a path, as a name that is an ordinary file's on Linux, macOS and Windows."""
    part = _UNPORTABLE.sub("_", part)
    return _shortened(f"_{part}") if _DEVICE.match(part) else part


def by_importance(sizes: Mapping[str, int]) -> list[str]:
    """Names in the order in which to keep them when there is no room for all.

    Hidden files come last. The rest take turns by their top folder and ending, small before large, so
    that a thousand files of one kind cannot crowd out the single file of another.
    """
    by_size = sorted(sizes, key=sizes.__getitem__)
    kinds: defaultdict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for name in by_size:
        top, is_in_folder, _ = name.partition("/")
        _, has_dot, ending = name.rpartition(".")
        has_ending = has_dot and "/" not in ending
        kinds[is_hidden(name), top if is_in_folder else "", ending if has_ending else ""].append(name)
    ranks: dict[str, int] = {}
    for (are_hidden, _, _), names in kinds.items():
        ranks.update(zip(names, itertools.count(len(by_size) if are_hidden else 0)))
    return sorted(by_size, key=ranks.__getitem__)
