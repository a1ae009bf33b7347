"""Jupyter's messages as WebSocket frames: JSON text, or the binary frames of its first and second layouts."""

from __future__ import annotations

import itertools
import struct
from typing import Any, NamedTuple

from pydantic_core import from_json

from kernelexec.server.bodies import as_json

V1_SUBPROTOCOL = "v1.kernel.websocket.jupyter.org"
_PARTS = ("header", "parent_header", "metadata", "content")
_PIECES_READ = 6  # The channel, the parts, and where the first buffer starts. No kernel here takes buffers.
Message = dict[str, Any]


class ClientMessage(NamedTuple):
    kind: str
    channel: str
    header: dict[str, Any]
    content: dict[str, Any]


def decode(frame: str | bytes, *, is_v1: bool) -> ClientMessage:
    """Clients leave out, or get wrong, all but the type. Raises ValueError if that is missing too."""
    if isinstance(frame, str):
        message = from_json(frame)
    elif is_v1:
        channel_name, *parts = _pieces(frame, "<Q")
        message = {"channel": channel_name.decode(), **dict(zip(_PARTS, map(from_json, parts), strict=False))}
    else:
        message = from_json(_pieces(frame, ">I")[0])
    match message:
        case {"header": {"msg_type": str(kind)} as header}:
            content = message.get("content")
            channel = "control" if message.get("channel") == "control" else "shell"
            return ClientMessage(kind, channel, dict(header), content if isinstance(content, dict) else {})
    raise ValueError("it has no header with a msg_type")


def _pieces(frame: bytes, number_format: str) -> list[bytes]:
    """A count comes first, and then where each piece starts."""
    width = struct.calcsize(number_format)
    try:
        (count,) = struct.unpack_from(number_format, frame)
        starts = [struct.unpack_from(number_format, frame, width * (1 + n))[0] for n in range(min(count, _PIECES_READ))]
    except struct.error:
        raise ValueError("it is cut short") from None
    if not starts:
        raise ValueError("it is empty")
    return [frame[start:end] for start, end in itertools.pairwise([*starts, len(frame)])]


def encode(message: Message, *, is_v1: bool) -> str | bytes:
    if not is_v1:
        return as_json(message).decode()
    pieces = [message["channel"].encode(), *(as_json(message[name]) for name in _PARTS)]
    count = len(pieces) + 1
    offsets = itertools.accumulate(map(len, pieces), initial=8 * (1 + count))
    return struct.pack(f"<{1 + count}Q", count, *offsets) + b"".join(pieces)
