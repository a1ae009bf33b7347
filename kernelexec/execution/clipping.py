"""Keeps the head and the tail of a flow of text, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from kernelexec.common.text import cut_notice

_LONGEST_MERGED = 4096  # Small pieces of one stream are joined, up to this many characters.
_ENTRY_COST = 16


class ClippedLog:
    """Pieces of text, each from a named stream, and among them items that are never cut."""

    def __init__(self, limit: int) -> None:
        self.cut = 0  # In characters.
        self._head: list[tuple[str, Any]] = []
        self._tail: deque[tuple[str, Any]] = deque()
        self._tail_room = limit // 2
        self._head_room = limit - self._tail_room
        self._cut_stream = "stdout"

    def add_text(self, stream: str, text: str) -> None:
        if self._head_room > 0:
            start = text[: self._head_room]
            text = text[self._head_room :]
            self._head_room -= _append(self._head, stream, start)
        if text:
            self._tail_room -= _append(self._tail, stream, text)
            self._trim()

    def add_item(self, item: Any) -> None:
        pieces = self._head if self._head_room > 0 else self._tail
        pieces.append(("", item))

    def _trim(self) -> None:
        while self._tail_room < 0 and self._tail:
            stream, text = self._tail.popleft()
            if not stream:
                self._head.append((stream, text))
                continue
            removed = min(len(text), -self._tail_room)
            self.cut += removed
            self._cut_stream = stream
            self._tail_room += removed
            if removed < len(text):
                self._tail.appendleft((stream, text[removed:]))
            elif self._tail and self._tail[0][0] not in ("", stream):
                self._tail_room += _ENTRY_COST

    def pieces(self) -> Iterator[tuple[str, Any]]:
        """(stream, text), or ("", item). The cut is announced in its place."""
        yield from self._head
        if self.cut:
            yield self._cut_stream, cut_notice(self.cut)
        yield from self._tail

    def text(self) -> str:
        return "".join(text for _, text in self.pieces())


def _append(pieces: list[tuple[str, Any]] | deque[tuple[str, Any]], stream: str, text: str) -> int:
    """Return the room that it takes. A change of stream costs some, or tiny pieces would fill the memory."""
    previous = pieces[-1][0] if pieces else ""
    if previous == stream and len(pieces[-1][1]) < _LONGEST_MERGED:
        pieces[-1] = (stream, pieces[-1][1] + text)
    else:
        pieces.append((stream, text))
    return len(text) + (_ENTRY_COST if previous not in ("", stream) else 0)
