"""Puts a kernel's stdout, stderr and messages back in the order in which they were made.

The kernel writes a numbered mark to both pipes around each write to stderr and before each message.
Whatever follows mark N waits until both pipes have been read up to N.
"""

from __future__ import annotations

import codecs
import heapq
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

STREAMS = ("stdout", "stderr")
_MOST_HELD = 4 * 2**20
_MARK_TAIL = 13


class Sequencer:
    def __init__(self, token: str) -> None:
        self.cells_begun = 0
        self._prefix = b"\xff" + token.encode()  # No UTF-8 text has that first byte.
        self._mark = re.compile(re.escape(self._prefix) + rb"(\d{12})([b.])")
        self._reached = [0, 0]
        self._unfinished = [b"", b""]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in STREAMS]
        self._held: list[tuple[int, bool, int, int, str, Any]] = []
        self._held_size = 0
        self._arrivals = itertools.count()

    def add_bytes(self, stream: int, data: bytes) -> None:
        data = self._unfinished[stream] + data
        cut = data.rfind(b"\xff", -(len(self._prefix) + _MARK_TAIL - 1))
        if cut < 0 or not self._prefix.startswith(data[cut : cut + len(self._prefix)]):
            cut = len(data)
        data, self._unfinished[stream] = data[:cut], data[cut:]
        parts = self._mark.split(data) if b"\xff" in data else [data]
        self._add_text(stream, parts[0])
        for number, flag, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            if 0 < int(number) - self._reached[stream] < 10:  # An interrupt can skip one. More is forgery.
                self._reached[stream] = int(number)
            self.cells_begun += flag == b"b" and stream == 0
            self._add_text(stream, text)

    def _add_text(self, stream: int, data: bytes, *, final: bool = False) -> None:
        if (data or final) and (text := self._decoders[stream].decode(data, final)):
            self._hold(self._reached[stream], len(text), STREAMS[stream], text)

    def add_message(self, mark: int, size: int, message: Any) -> None:
        self._hold(mark, min(size, _MOST_HELD // 4), "message", message)

    def _hold(self, mark: int, size: int, kind: str, item: Any) -> None:
        size += 200  # What the entry itself takes.
        heapq.heappush(self._held, (mark, kind != "message", next(self._arrivals), size, kind, item))
        self._held_size += size

    def end_text(self) -> None:
        """Let go of half a character, as no more of it is coming."""
        for stream, rest in enumerate(self._unfinished):
            self._add_text(stream, rest, final=True)
        self._unfinished = [b"", b""]

    def release(self, *, everything: bool = False) -> Iterator[tuple[str, Any]]:
        """Yield ("stdout" or "stderr", text) and ("message", message) as their turns come."""
        floor = sys.maxsize if everything else min(self._reached)
        # A cell that forges marks spoils its own order, and cannot make the host hold more.
        while self._held and (self._held[0][0] <= floor or self._held_size > _MOST_HELD or everything):
            *_, size, kind, item = heapq.heappop(self._held)
            self._held_size -= size
            yield kind, item
