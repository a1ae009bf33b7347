"""Carries a running cell's output to a reader on another thread or machine, at the reader's pace."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable

from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import MIB
from kernelexec.common.text import cut_notice
from kernelexec.result import Chunk, Listener

_FULL_BYTES = MIB
_MOST_BYTES = 4 * MIB  # Once the cell is no longer held back.
_CHUNK_OVERHEAD = 200
_POLL_SECONDS = 0.005


class OutputQueue:
    """A `Listener` that is filled on the core loop and emptied by the reader. Each counter has one writer."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self._chunks: deque[tuple[Chunk, int]] = deque()  # Each with its size.
        self._pushed_bytes = 0
        self._taken_bytes = 0
        self._cut_characters = 0
        self._holds_back = True

    @property
    def is_full(self) -> bool:
        return self._holds_back and self._pushed_bytes - self._taken_bytes > _FULL_BYTES

    def end_backpressure(self) -> None:
        self._holds_back = False

    def push(self, chunk: Chunk) -> None:
        overflows = not self._holds_back and self._pushed_bytes - self._taken_bytes > _MOST_BYTES
        if overflows and chunk.kind not in ("error", "notice"):
            self._cut_characters += len(chunk)
            return
        if self._cut_characters:
            self._append(Chunk(cut_notice(self._cut_characters), "notice"))
            self._cut_characters = 0
        self._append(chunk)

    def _append(self, chunk: Chunk) -> None:
        size = _size(chunk)
        self._pushed_bytes += size
        self._chunks.append((chunk, size))
        if len(self._chunks) == 1:
            self.wake()

    def take(self) -> list[Chunk]:
        """What has come, with neighbouring text joined, so that a slow reader catches up."""
        chunks = []
        while self._chunks:
            chunk, size = self._chunks.popleft()
            chunks.append(chunk)
            self._taken_bytes += size
        joined: list[Chunk] = []
        for kind, group in itertools.groupby(chunks, key=lambda chunk: chunk.kind):
            neighbours = list(group)
            if kind in ("stdout", "stderr"):
                joined.append(Chunk("".join(neighbours), kind))
            else:
                joined += neighbours
        return joined


def _size(chunk: Chunk) -> int:
    return _CHUNK_OVERHEAD + len(chunk) + (cost_of(chunk.output) if chunk.output else 0)


async def relay(chunks: Iterable[Chunk], listener: Listener) -> None:
    """Pass on output from another machine, no faster than the listener takes it."""
    for chunk in chunks:
        while listener.is_full:
            await asyncio.sleep(_POLL_SECONDS)
        listener.push(chunk)
