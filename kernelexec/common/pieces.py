"""A large body of a request or an answer. One piece is encoded at a time, which spares the memory and the loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

import pybase64

from kernelexec.common.sizes import KIB

_PIECE_SIZE = 768 * KIB  # A multiple of three, so that the pieces' base64 can be joined.


@dataclass(frozen=True)
class InBase64:
    data: bytes


class Body:
    def __init__(self, *parts: bytes | InBase64) -> None:
        self._parts = parts
        self.size = sum(-(-len(part.data) // 3) * 4 if isinstance(part, InBase64) else len(part) for part in parts)
        self.is_small = self.size <= _PIECE_SIZE

    def _small_pieces(self) -> Iterator[bytes]:
        for part in self._parts:
            data = part.data if isinstance(part, InBase64) else part
            for start in range(0, len(data), _PIECE_SIZE):
                piece = data[start : start + _PIECE_SIZE]
                yield pybase64.b64encode(piece) if isinstance(part, InBase64) else piece

    def whole(self) -> bytes:
        return b"".join(self._small_pieces())

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        gathered = bytearray()
        for piece in self._small_pieces():
            gathered += piece
            if len(gathered) >= _PIECE_SIZE:
                yield bytes(gathered)
                gathered.clear()
                await asyncio.sleep(0)  # Sending waits only for a peer that is slow.
        if gathered:
            yield bytes(gathered)
