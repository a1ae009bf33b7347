"""The host's side of ZMQ's wire protocol (ZMTP 3.0, RFC 23), for one PAIR connection.

libzmq holds a whole multipart message in memory before any limit can be applied to it, and it
reconnects by path. Neither is safe when the peer is a cell, so the host reads the frames itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

MAX_MESSAGE = 32 * 2**20
_MAX_FRAMES = 64
_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x04PAIR"
HANDSHAKE = _GREETING + bytes([_COMMAND, len(_READY)]) + _READY


class ProtocolError(ValueError):
    pass


def encode(frames: Sequence[bytes]) -> bytes:
    more = [_MORE] * (len(frames) - 1) + [0]
    return b"".join(
        bytes([flag | _LONG]) + len(frame).to_bytes(8) + frame
        for flag, frame in zip(more, frames, strict=True)
    )


class Decoder:
    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.peer_is_ready = False  # Until then, libzmq would take a message for a broken handshake.
        self._limit = limit
        self._buffer = bytearray()
        self._skip = len(_GREETING)
        self._frames: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> Iterator[list[bytes] | None]:
        """Yield each whole message. One over the limit is never held, and yields None."""
        buffer = self._buffer
        buffer += data
        while True:
            if self._skip:
                skipped = min(self._skip, len(buffer))
                del buffer[:skipped]
                self._skip -= skipped
            if not buffer or len(buffer) < (start := 9 if buffer[0] & _LONG else 2):
                return
            flags, length = buffer[0], int.from_bytes(buffer[1:start])
            if flags > _MORE | _LONG | _COMMAND or length > 2**40 or len(self._frames) > _MAX_FRAMES:
                raise ProtocolError("a broken frame")
            if flags & _COMMAND:
                self._skip, self.peer_is_ready = start + length, True
                continue
            if self._size + length > self._limit:
                self._skip = start + length
                self._frames.append(b"")
            elif len(buffer) < start + length:
                return
            else:
                self._frames.append(bytes(memoryview(buffer)[start : start + length]))
                del buffer[: start + length]
            self._size += length
            if not flags & _MORE:
                frames, size, self._frames, self._size = self._frames, self._size, [], 0
                yield frames if size <= self._limit else None
