"""Reads and checks the values of single settings. Each function raises ValueError with the reason."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from kernelexec.common.languages import LANGUAGES, find_language

BUILT_IN_IMAGES = ("standard", "slim", "full")
_MOST_ENV_BYTES = 100_000
_SANDBOX_FOLDERS = (
    "/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/proc", "/dev", "/sys", "/run", "/tmp", "/var",
    "/work", "/home", "/opt/kernelexec", "/opt/packages", "/mnt/data",
)  # fmt: skip
_HOST = re.compile(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:\d{1,5})?")
_COMMENT = re.compile(r"(^|\s)#.*")


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def language_name(value: Any) -> str:
    language = find_language(value)
    if language is None:
        *others, last = map(repr, LANGUAGES)
        raise ValueError(f"it should be {', '.join(others)} or {last}")
    return language.name


def entries(value: Any) -> Any:
    """Accept a list as text too: JSON, or one entry a line with `#` comments."""
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("[") else [value]
    if not isinstance(value, list | tuple | set) or not all(isinstance(entry, str) for entry in value):
        return value
    lines = [line for entry in value for line in entry.removeprefix("\ufeff").splitlines()]
    stripped = [_COMMENT.sub("", line).strip() for line in lines]
    return tuple(line for line in stripped if line)


def table(value: Any) -> Any:
    """Accept a table as JSON too, and paths as its keys."""
    if isinstance(value, Mapping):
        return {os.fspath(key) if isinstance(key, os.PathLike) else key: item for key, item in value.items()}
    return json.loads(value) if isinstance(value, str) else value


def image(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    name = os.fspath(value)
    return name.lower() if name.lower() in BUILT_IN_IMAGES else os.path.abspath(name)


def absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def optional_absolute(path: Path | None) -> Path | None:
    return None if path is None else absolute(path)


def variables(value: dict[str, str]) -> dict[str, str]:
    for name, text in value.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable name: use letters, digits and underscores")
        if "\0" in text:
            raise ValueError(f"the value of {name} holds a NUL character")
    if sum(len(name) + len(text.encode()) for name, text in value.items()) > _MOST_ENV_BYTES:
        raise ValueError(f"the variables are over {_MOST_ENV_BYTES:,} bytes: pass large data with files=")
    return value


def mounts(value: dict[str, Path]) -> dict[str, Path]:
    checked: dict[str, Path] = {}
    for target, source in value.items():
        point = PurePosixPath(target)
        if point.root != "/" or ".." in point.parts or "\0" in target:
            raise ValueError(f"{target!r} is not an absolute path in the sandbox, such as '/data'")
        for taken in (*_SANDBOX_FOLDERS, *checked):
            if point.is_relative_to(taken) or PurePosixPath(taken).is_relative_to(point):
                raise ValueError(f"{target!r} overlaps {taken}: choose another path, such as '/data'")
        checked[str(point)] = folder(source)
    return checked


def folder(path: Path) -> Path:
    if not path.expanduser().is_dir():
        raise ValueError(f"{path} is not a folder")
    return path.expanduser().resolve()


def optional_folder(path: Path | None) -> Path | None:
    return None if path is None else folder(path)


def hosts(value: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(host.strip().lower().rstrip(".") for entry in value for host in entry.split(","))
    for name in names:
        if not _HOST.fullmatch(name):
            raise ValueError(f"{name!r} is not like 'example.com', '*.example.com' or 'db.internal:8080'")
    return names
