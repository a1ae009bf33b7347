"""JSON messages, with descriptors, on the control sockets that lead to the host."""

import json
import os
import socket
import traceback
from collections.abc import Callable, Sequence
from typing import Any


def send(channel: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode() + b"\n"], descriptors)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message, or None once the host has gone."""
    data, descriptors, _, _ = socket.recv_fds(channel, 1 << 18, 16)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(data) if data else None, descriptors


def serve_in_forks(channel: socket.socket, handle: Callable[[Any, socket.socket, list[int]], None]) -> None:
    """Give each request a process of its own. Its first descriptor is the socket to answer on."""
    while True:
        request, descriptors = receive(channel)
        if request is None:
            return
        if os.fork() == 0:
            try:
                channel.close()
                reply = socket.socket(fileno=descriptors[0])
                try:
                    handle(request, reply, descriptors[1:])
                except Exception as error:
                    send(reply, {"error": "".join(traceback.format_exception_only(error)).strip()})
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
