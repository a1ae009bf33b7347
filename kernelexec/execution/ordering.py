"""Puts a kernel's stdout, stderr and messages back in the order in which they were made.

The kernel writes a numbered mark to both pipes around each write to stderr and before each message.
Whatever follows mark N waits until both pipes have been read up to N.
"""

from __future__ import annotations

import codecs
import heapq
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

from kernelexec.common.sizes import MIB

STREAMS = ("stdout", "stderr")
STDOUT, STDERR = range(2)
# A mark is this byte, which no UTF-8 text has, then the kernel's token, a number, and its kind: "." for a plain
# one, "b" if a cell begins, and ">" and "<" for the place and size of a block from the kernel's shared buffer.
_MARK_START = b"\xff"
_MARK_DIGITS = 12
_REST_OF_MARK = re.compile(rb"(\d{%d})([.b><])" % _MARK_DIGITS)
_LARGEST_STEP = 9  # An interrupt can skip a number. A larger step is a forgery.
_MOST_HELD = 4 * MIB
_ENTRY_BYTES = 200


# The mark, whether it is text (a message goes before the text that follows its mark), and its arrival sort it.
# Then come its size, its kind and itself. It is a plain tuple, as there is one for each write to stderr.
_Held = tuple[int, bool, int, int, str, Any]


class _Blocks:
    """A block comes a second time if the kernel was interrupted or killed as it sent it."""

    def __init__(self) -> None:
        self.taken = 0  # Of all the bytes that have passed through the shared buffer.
        self.place = 0  # Of the next byte to come.
        self.remaining = 0  # Of the block that is coming.

    def without_repeats(self, data: bytes) -> bytes:
        size = min(len(data), self.remaining)
        repeated = min(size, max(0, self.taken - self.place))
        self.place += size
        self.remaining -= size
        self.taken = max(self.taken, self.place)
        return data[repeated:]


class Sequencer:
    def __init__(self, token: str) -> None:
        self.cells_begun = 0
        self._prefix = _MARK_START + token.encode()
        self._reached = [0, 0]
        self._unfinished = [b"", b""]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in STREAMS]
        self._held: list[_Held] = []
        self._held_size = 0
        self._blocks = _Blocks()
        self._arrivals = itertools.count()

    def add_bytes(self, stream: int, data: bytes) -> None:
        data = self._unfinished[stream] + data
        end = self._start_of_unfinished_mark(data)
        self._unfinished[stream] = data[end:]
        data = data[:end]
        first_text, *rest = data.split(self._prefix) if _MARK_START in data else [data]
        self._add_text(stream, first_text)
        for piece in rest:
            mark = _REST_OF_MARK.match(piece)
            if mark:
                self._take_mark(stream, int(mark[1]), mark[2])
            text = piece[mark.end() :] if mark else self._prefix + piece
            if text:
                self._add_text(stream, text)

    def _take_mark(self, stream: int, number: int, kind: bytes) -> None:
        if stream == STDOUT:
            self._blocks.remaining = number if kind == b"<" else 0
        if kind == b">":
            self._blocks.place = number
        elif kind != b"<" and 0 < number - self._reached[stream] <= _LARGEST_STEP:
            self._reached[stream] = number
        if kind == b"b" and stream == STDOUT:
            self.cells_begun += 1

    def add_unsent(self, place: int, data: bytes) -> None:
        """What was in the kernel's shared buffer at its end. The pipe may have brought some of it."""
        if data and place <= self._blocks.taken:  # Or the kernel lives, and the pipe had more than was read.
            self._add_text(STDOUT, self._unfinished[STDOUT])
            self._unfinished[STDOUT] = b""
            self._blocks.place, self._blocks.remaining = place, len(data)
            self._add_text(STDOUT, data)

    def _start_of_unfinished_mark(self, data: bytes) -> int:
        """Or the end of the data, if it does not end in the middle of one."""
        start = data.rfind(_MARK_START, -(len(self._prefix) + _MARK_DIGITS))
        could_be_mark = start >= 0 and self._prefix.startswith(data[start : start + len(self._prefix)])
        return start if could_be_mark else len(data)

    def _add_text(self, stream: int, data: bytes, *, final: bool = False) -> None:
        if stream == STDOUT and self._blocks.remaining:
            data = self._blocks.without_repeats(data)
        text = self._decoders[stream].decode(data, final) if data or final else ""
        if text:
            self._hold(self._reached[stream], len(text), STREAMS[stream], text)

    def add_message(self, mark: int, size: int, message: Any) -> None:
        # Counted in full, one large display would push everything out of its turn.
        self._hold(mark, min(size, _MOST_HELD // 4), "message", message)

    def _hold(self, mark: int, size: int, kind: str, item: Any) -> None:
        size += _ENTRY_BYTES
        heapq.heappush(self._held, (mark, kind != "message", next(self._arrivals), size, kind, item))
        self._held_size += size

    def end_text(self) -> None:
        """Let go of half a character, as no more of it is coming."""
        for stream, rest in enumerate(self._unfinished):
            self._add_text(stream, rest, final=True)
        self._unfinished = [b"", b""]

    def release(self, *, everything: bool = False) -> Iterator[tuple[str, Any]]:
        """Yield ("stdout" or "stderr", text) and ("message", message) as their turns come."""
        for kind, neighbours in itertools.groupby(self._due(everything), key=operator.itemgetter(0)):
            if kind == "message":
                yield from neighbours
            else:
                yield kind, "".join([text for _, text in neighbours])

    def _due(self, everything: bool) -> list[tuple[str, Any]]:
        due = []
        reached = min(self._reached)
        # A cell that forges marks spoils its own order, and cannot make the host hold more.
        while self._held and (everything or self._held[0][0] <= reached or self._held_size > _MOST_HELD):
            _, _, _, size, kind, item = heapq.heappop(self._held)
            self._held_size -= size
            due.append((kind, item))
        return due
