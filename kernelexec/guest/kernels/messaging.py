"""Sends a kernel's messages in step with its stdout and stderr."""

import json
import signal
from typing import Any

from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session

from .streams import Streams, signals_held


def _pack(value: Any) -> bytes:
    try:
        text = json.dumps(value, default=json_default, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(json_clean(value), ensure_ascii=False)
    return text.encode(errors="replace")


class OrderedSession(Session):
    """Numbers each message with a mark in the streams, and waits until the host has each display.

    So a crash loses nothing that was shown, and a slow host holds the kernel back.
    """

    streams: Streams | None = None
    unconfirmed = 0

    def frames_of(self, message: dict[str, Any], packed_content: bytes, mark: int) -> list[bytes]:
        return self.serialize(message | {"content": packed_content, "metadata": {"mark": mark}})

    def receive(self, socket: Any) -> dict[str, Any]:
        _delimiter, _signature, header, _parent, metadata, content = map(bytes.decode, socket.recv_multipart())
        return {"header": json.loads(header), "metadata": json.loads(metadata), "content": json.loads(content)}

    def send(self, stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *_: Any, **__: Any) -> Any:
        message = msg_or_type if isinstance(msg_or_type, dict) else self.msg(msg_or_type, content, parent)
        if not (self.streams and self.streams.in_kernel):
            return message
        self.streams.flush()
        packed = _pack(message["content"])
        needs_confirmation = not message["msg_type"].endswith("_reply")
        with self.streams.lock:
            with signals_held([signal.SIGINT]):  # One between two frames would leave half a message on the socket.
                stream.send_multipart(self.frames_of(message, packed, self.streams.mark()))
                self.unconfirmed += needs_confirmation
            while needs_confirmation and self.unconfirmed:  # An interrupt may have left an earlier one unread.
                stream.recv()
                self.unconfirmed -= 1
        return message
