"""Moves a client's connection from a front to the server, with what has been read from it."""

from __future__ import annotations

import contextlib
import os
import socket

from kernelexec.sandbox.descriptors import own


def send_connection(passage: socket.socket, connection: int, unparsed: bytes) -> None:
    """The bytes go as a file, as they may be more than one packet takes."""
    with open(os.memfd_create("request"), "w+b") as file:
        file.write(unparsed)
        file.seek(0)
        socket.send_fds(passage, [b"c"], [connection, file.fileno()])


def receive_connection(passage: socket.socket) -> tuple[socket.socket, bytes]:
    """Raises EOFError once the front has gone, and OSError if this process has no descriptor left."""
    data, descriptors, _, _ = socket.recv_fds(passage, 1, 2)
    if not data:
        raise EOFError
    with contextlib.ExitStack() as received:
        for descriptor in descriptors:
            received.callback(os.close, descriptor)
        if len(descriptors) < 2:
            raise OSError("a connection was lost on its way")
        connection, file = descriptors
        unparsed = os.pread(file, os.fstat(file).st_size, 0)
        return own(socket.socket(fileno=os.dup(connection))), unparsed
