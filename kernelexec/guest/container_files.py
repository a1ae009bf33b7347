"""A container's files, for the host.

The answer is a line of JSON, then any content. An error is its number, negated.
"""

import contextlib
import errno
import json
import os
import socket
from typing import Any, BinaryIO, cast

from .file_tree import FileTree

REQUESTS = ("put", "scan", "size", "read")
_PATIENCE_SECONDS = 60
_COPY_BYTES = 2**20


def serve(request: dict[str, Any], connection: socket.socket, *, has_workdir: bool) -> None:
    connection.settimeout(_PATIENCE_SECONDS)
    root = os.open("/", os.O_RDONLY | os.O_DIRECTORY)
    # If the connection fails, the host finds that out for itself.
    with contextlib.suppress(OSError), connection, cast(BinaryIO, connection.makefile("rwb")) as stream:
        try:
            _do(request, FileTree(root, lends_modes=not has_workdir), stream)
        except OSError as error:
            _answer(stream, -(error.errno or errno.EIO))
    os.close(root)


def _answer(stream: BinaryIO, value: Any) -> None:
    stream.write(json.dumps(value).encode() + b"\n")
    stream.flush()


def _do(request: dict[str, Any], files: FileTree, stream: BinaryIO) -> None:
    path = request["path"]
    if request["do"] == "scan":
        _answer(stream, files.scan(path, hidden=request["hidden"], since_ns=request["since_ns"]))
    elif request["do"] == "size":
        _answer(stream, files.size(path))
    elif request["do"] == "put":
        _answer(stream, 0)  # Until this, the content could be taken for more of the request.
        _answer(stream, {path: files.put(path, stream, request["mode"])})
    else:
        with files.open(path) as file:
            left = min(request["size"], os.fstat(file.fileno()).st_size)
            _answer(stream, left)
            while left:
                data = file.read(min(left, _COPY_BYTES))
                if not data:
                    break  # The file has shrunk, which the host sees from the count.
                left -= stream.write(data)
