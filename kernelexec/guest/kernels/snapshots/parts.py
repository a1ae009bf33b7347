"""One part of a snapshot: any content, then an index in JSON, then the index's length in eight bytes."""

import json
import mmap
import os
import sys
from collections.abc import Callable
from socket import socket
from typing import Any

Span = tuple[int, int]  # The offset in the part, and the size.
_LENGTH_BYTES = 8
_GATHERED_BYTES = 2**18
_ALIGNMENT = 64  # As vector instructions like it. The host starts each part at a multiple of this.


class HostStoppedError(BaseException):
    """The host takes no more. This is no `Exception`, so that no variable gets the blame."""


def reason_for(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class PartWriter:
    def __init__(self, connection: socket, on_progress: Callable[[], None]) -> None:
        """`connection` has a timeout, so that a slow host does not look like a writer that is stuck."""
        self.size = 0
        self._connection = connection
        self._on_progress = on_progress
        self._gathered = bytearray()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if len(self._gathered) + view.nbytes > _GATHERED_BYTES:
            self.flush()
        if view.nbytes > _GATHERED_BYTES:
            self._send(view.cast("B"))
        else:
            self._gathered += view
        self.size += view.nbytes
        return view.nbytes

    def flush(self) -> None:
        gathered = self._gathered
        self._gathered = bytearray()
        self._send(memoryview(gathered))

    def _send(self, view: memoryview) -> None:
        while view:
            self._on_progress()
            try:
                view = view[self._connection.send(view) :]
            except TimeoutError:
                continue
            except OSError:
                raise HostStoppedError from None

    def align(self) -> None:
        self.write(bytes(-self.size % _ALIGNMENT))

    def finish(self, index: dict[str, Any]) -> None:
        encoded = json.dumps(index, ensure_ascii=False).encode(errors="surrogatepass")
        self.write(encoded)
        self.write(len(encoded).to_bytes(_LENGTH_BYTES))
        self.flush()


class Part:
    """A part that the host has shown to the sandbox. It is mapped, so branches share what they do not change."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.path: str = request["path"]
        self.start: int = request["offset"]
        # The host has put these in place of the values of variables that this session was not given.
        self.masks: list[tuple[str, bytes]] = [(name, mask.encode()) for name, mask in request["masks"]]
        descriptor = os.open(self.path, os.O_RDONLY)
        without_descriptor: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}
        self.mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY, **without_descriptor)
        os.close(descriptor)
        end_of_index = request["size"] - _LENGTH_BYTES
        index_size = int.from_bytes(self.view((end_of_index, _LENGTH_BYTES)))
        self.content: Span = (0, end_of_index - index_size)
        self.index: dict[str, Any] = json.loads(bytes(self.view((end_of_index - index_size, index_size))))

    def view(self, span: Span) -> memoryview:
        start = self.start + span[0]
        return memoryview(self.mapping)[start : start + span[1]]

    def masking_in(self, content: Span | bytes | bytearray | str) -> str | None:
        """If the host has masked something in `content`, the reason to give for its loss."""
        if isinstance(content, str):
            content = content.encode(errors="surrogatepass")
        for name, mask in self.masks:
            if isinstance(content, bytes | bytearray):
                is_found = mask in content
            else:
                start = self.start + content[0]
                is_found = self.mapping.find(mask, start, start + content[1]) >= 0
            if is_found:
                return f"it held the value of {name} from env=, which a snapshot leaves out"
        return None
