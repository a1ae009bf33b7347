"""The host's side of ZMQ's wire protocol (ZMTP 3.0, RFC 23), for one PAIR connection.

libzmq holds a whole multipart message in memory before any limit can be applied to it, and it
reconnects by path. Neither is safe when the peer is a cell, so the host reads the frames itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelexec.common.sizes import MIB

MAX_MESSAGE = 32 * MIB
_MOST_FRAMES = 64
_LONGEST_CREDIBLE_FRAME = 2**40
# A frame starts with a byte of these flags, and then its length in one byte, or in eight if it is long.
_MORE, _LONG, _COMMAND = 1, 2, 4
_SHORT_HEADER, _LONG_HEADER = 2, 9
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x04PAIR"
HANDSHAKE = _GREETING + bytes([_COMMAND, len(_READY)]) + _READY


class ProtocolError(ValueError):
    pass


def encode(frames: Sequence[bytes]) -> bytes:
    parts = []
    for number, frame in enumerate(frames, 1):
        flags = _LONG | (_MORE if number < len(frames) else 0)
        parts += [bytes([flags]), len(frame).to_bytes(_LONG_HEADER - 1), frame]
    return b"".join(parts)


class Decoder:
    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.peer_is_ready = False  # Until then, libzmq would take a message for a broken handshake.
        self._limit = limit
        self._buffer = bytearray()
        self._to_skip = len(_GREETING)
        self._frames: list[bytes] = []
        self._message_size = 0

    def feed(self, data: bytes) -> Iterator[list[bytes] | None]:
        """Yield each whole message. One over the limit is never held, and yields None."""
        self._buffer += data
        while True:
            header = self._next_header()
            if header is None:
                return
            flags, start, length = header
            if flags & _COMMAND:
                self.peer_is_ready = True
                self._to_skip = start + length
                continue
            if self._message_size + length > self._limit:
                self._frames.append(b"")
            elif len(self._buffer) >= start + length:
                self._frames.append(bytes(memoryview(self._buffer)[start : start + length]))
            else:
                return
            self._to_skip = start + length
            self._message_size += length
            if not flags & _MORE:
                yield self._take_message()

    def _next_header(self) -> tuple[int, int, int] | None:
        """The next frame's flags, where its body starts, and its length. None until they have come."""
        skipped = min(self._to_skip, len(self._buffer))
        del self._buffer[:skipped]
        self._to_skip -= skipped
        if not self._buffer:
            return None
        flags = self._buffer[0]
        start = _LONG_HEADER if flags & _LONG else _SHORT_HEADER
        if len(self._buffer) < start:
            return None
        length = int.from_bytes(self._buffer[1:start])
        has_unknown_flags = flags & ~(_MORE | _LONG | _COMMAND)
        if has_unknown_flags or length > _LONGEST_CREDIBLE_FRAME or len(self._frames) > _MOST_FRAMES:
            raise ProtocolError("a broken frame")
        return flags, start, length

    def _take_message(self) -> list[bytes] | None:
        frames = self._frames if self._message_size <= self._limit else None
        self._frames = []
        self._message_size = 0
        return frames
