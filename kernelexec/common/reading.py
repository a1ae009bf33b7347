"""Reads the files that users write, and explains what is wrong with them."""

from __future__ import annotations

import contextlib
import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pybase64

from kernelexec.errors import InputError


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Around the use of a user's file, so that a failure names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, limit: int = -1) -> str:
    """A user's text file, whatever its line ends, and with or without a BOM."""
    try:
        with reading(path), path.open(encoding="utf-8-sig") as file:
            text = file.read(limit)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    return normal_keys(table, path)


def normal_keys(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """For a table of the file `path`, whose keys may be in any letter case, with `-` for `_`."""
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path} has the same key twice, in different spellings.")
    return values


def explain(problems: Iterable[Mapping[str, Any]], known: Iterable[str] = ()) -> str:
    """Pydantic's findings as plain sentences. They leave out the values, which may be secret."""
    sentences = []
    for problem in problems:
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden" and (names := sorted(known)):
            close = difflib.get_close_matches(place, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Allowed: {', '.join(names)}."
            sentences.append(f"{place} is not known. {hint}")
        else:
            reason = problem["msg"].removeprefix("Value error, ")
            sentences.append(f"{place}: {reason}." if place else f"{reason}.")
    return " ".join(sentences)


def from_base64(text: str, subject: str) -> bytes:
    """It may be wrapped in lines. `subject` begins the error's sentence."""
    try:
        return pybase64.b64decode("".join(text.split()), validate=True)
    except (ValueError, AttributeError):
        raise InputError(f"{subject} is not base64.") from None
