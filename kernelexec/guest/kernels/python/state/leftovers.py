"""Objects of the standard library that pickle refuses, and that ordinary cells leave behind."""

import csv
import gc
import io
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .makers import Reduction, UnsavableError, maker

_DIALECT_FIELDS = (
    "delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace", "strict",
)  # fmt: skip


@maker
def match(pattern: re.Pattern[Any], method: str, text: Any, start: int, end: int) -> Any:
    return getattr(pattern, method)(text, start, end)


def _reduce_match(found: re.Match[Any]) -> Reduction:
    for method, start in itertools.product(("search", "fullmatch"), (found.pos, found.start())):
        arguments = (found.re, method, found.string, start, found.endpos)
        again = match(*arguments)
        if again and again.regs == found.regs:
            return match, arguments
    raise UnsavableError("the match cannot be found again")


@maker
def csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    return csv.writer(file, **dialect)


@maker
def csv_reader(lines: Any, dialect: dict[str, Any], line_count: int) -> Any:
    reader = csv.reader(_Lines(lines, line_count), **dialect)
    for _ in range(line_count):  # Which is the only way to set its count of lines.
        next(reader)
    return reader


class _Lines:
    def __init__(self, lines: Any, blank_count: int) -> None:
        self.lines = lines
        self._blank_count = blank_count

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> Any:
        self._blank_count -= 1
        return "" if self._blank_count >= 0 else next(self.lines)


def _dialect_of(value: Any) -> dict[str, Any]:
    return {name: getattr(value.dialect, name) for name in _DIALECT_FIELDS}


def _reduce_writer(writer: Any) -> Reduction:
    (write,) = (part for part in gc.get_referents(writer) if hasattr(part, "__self__"))
    return csv_writer, (write.__self__, _dialect_of(writer))


def _reduce_reader(reader: Any) -> Reduction:
    (lines,) = (part for part in gc.get_referents(reader) if hasattr(type(part), "__next__"))
    return csv_reader, (lines.lines if isinstance(lines, _Lines) else lines, _dialect_of(reader), reader.line_num)


@maker
def closed_buffer(kind: Any) -> Any:
    with kind() as buffer:
        return buffer


def _reduce_buffer(buffer: Any) -> Reduction:
    return (closed_buffer, (type(buffer),)) if buffer.closed else NotImplemented


@maker
def finished_pool(size: int) -> Any:
    with ThreadPoolExecutor(size) as pool:
        return pool


def _reduce_pool(pool: Any) -> Reduction:
    if not pool._shutdown:
        raise UnsavableError("a pool of threads that has not been shut down cannot be saved")
    return finished_pool, (pool._max_workers,)


REDUCERS: dict[type, Any] = {
    re.Match: _reduce_match,
    type(csv.writer(io.StringIO())): _reduce_writer,
    type(csv.reader([])): _reduce_reader,
    io.StringIO: _reduce_buffer,
    io.BytesIO: _reduce_buffer,
    ThreadPoolExecutor: _reduce_pool,
}
