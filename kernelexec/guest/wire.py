"""JSON messages, with descriptors, on the control sockets that lead to the host."""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

_LONGEST_MESSAGE = 1 << 18
_DESCRIPTORS_SPACE = socket.CMSG_SPACE(16 * struct.calcsize("i"))
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_BACKLOG = 512


def send(channel: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode() if message else b"{}"  # The usual answer, and a fork is spared the encoder.
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]
    channel.sendmsg([data + b"\n"], rights if descriptors else [])


def receive_bytes(channel: socket.socket, longest: int = 64) -> tuple[bytes, list[int]]:
    data, rights, _, _ = channel.recvmsg(longest, _DESCRIPTORS_SPACE, _CLOSE_ON_EXEC)
    return data, memoryview(rights[0][2]).cast("i").tolist() if rights else []


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message, or None once the host has gone."""
    data, descriptors = receive_bytes(channel, _LONGEST_MESSAGE)
    return json.loads(data.decode()) if data else None, descriptors


def report(descriptor: int, error: Exception) -> None:
    with contextlib.suppress(OSError):  # The host has given up.
        os.write(descriptor, json.dumps({"error": f"{type(error).__name__}: {error}"}).encode() + b"\n")


@contextlib.contextmanager
def answering(descriptor: int) -> Iterator[socket.socket]:
    """In a fork, which ends with the block. The host is told of any error."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)
    try:
        yield channel
    except Exception as error:
        report(channel.fileno(), error)
    finally:
        os._exit(0)


def listen_on_loopback(port: int) -> socket.socket:
    """For a port that the host serves."""
    return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
