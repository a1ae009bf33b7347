"""JSON messages, with descriptors, on the control sockets that lead to the host."""

import json
import os
import socket
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

Handler = Callable[[Any, socket.socket, list[int]], None]
_LONGEST_MESSAGE, _MOST_DESCRIPTORS = 1 << 18, 16
_BACKLOG = 512


def send(channel: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode() + b"\n"], descriptors)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message, or None once the host has gone."""
    data, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(data) if data else None, descriptors


def serve_in_forks(channel: socket.socket, handle: Handler) -> None:
    """Give each request a process of its own. Its first descriptor is the socket to answer on."""
    while True:
        request, descriptors = receive(channel)
        if request is None:
            return
        if os.fork() == 0:
            channel.close()
            _handle_and_exit(handle, request, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _handle_and_exit(handle: Handler, request: Any, descriptors: list[int]) -> NoReturn:
    reply = socket.socket(fileno=descriptors[0])
    try:
        handle(request, reply, descriptors[1:])
    except Exception as error:
        send(reply, {"error": "".join(traceback.format_exception_only(error)).strip()})
    finally:
        os._exit(0)


def listen_on_loopback(port: int) -> socket.socket:
    """For a port that the host serves."""
    return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
