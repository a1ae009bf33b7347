"""Puts the buffer of stdout in a file, from which the host takes what is unsent if the kernel dies.

The file starts with the number of bytes that have been sent from it. Where it has no text, it has a filler.
Each block in the pipe follows a mark that gives its place, so the host takes no byte twice.
"""

import ctypes
import io
import mmap
import os
from typing import Any

from ...constants import UNSENT_BYTES, UNSENT_FILLER, UNSENT_HEADER
from ..streams import Streams, write_all

_BLANK = UNSENT_FILLER * UNSENT_BYTES


def _address_of(data: memoryview) -> int:
    """ctypes' own `from_buffer` would refuse it, as it is read-only."""
    view = (ctypes.c_void_p * 16)()  # More than a Py_buffer takes. Its first field is the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), view, 0)
    address = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _offset_of_buffer() -> int:
    """Where a BufferedWriter keeps its buffer's address. It is found by trial, so any version of Python will do."""
    addresses = []

    class Spy(io.BytesIO):
        def write(self, data: Any) -> int:
            addresses.append(_address_of(data))
            return len(data)

    writer = io.BufferedWriter(Spy())
    writer.write(b"?")
    writer.flush()
    offsets = range(0, io.BufferedWriter.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    return next(at for at in offsets if ctypes.c_void_p.from_address(id(writer) + at).value in addresses)


_OFFSET = _offset_of_buffer()


class SharedBuffer:
    def __init__(self, streams: Streams, file: int) -> None:
        os.pwrite(file, bytes(UNSENT_HEADER) + _BLANK, 0)
        self.blocks_sent = 0
        self.is_wanted = False  # If not, the writer gets its own buffer back with its next block.
        self._streams = streams
        self._memory = mmap.mmap(file, UNSENT_HEADER + UNSENT_BYTES)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory, UNSENT_HEADER))
        self._sent = 0
        self._writer: Any = None  # While it has this buffer.
        os.register_at_fork(after_in_child=self._take_back)

    def lend_to(self, writer: Any) -> None:
        """It has just been flushed, and no other thread can write to it."""
        self._take_back()
        self._memory[UNSENT_HEADER:] = _BLANK
        self._raw = writer.raw
        self._field = ctypes.c_void_p.from_address(id(writer) + _OFFSET)
        self._own_address = self._field.value or 0
        self._writer, self._raw.write, self._raw.close = writer, self._write, self._close
        self._field.value = self._address
        self.is_wanted = True

    def _take_back(self) -> None:
        if self._writer is not None:
            ctypes.memmove(self._own_address, self._address, UNSENT_BYTES)
            self._field.value = self._own_address
            del self._raw.write, self._raw.close
            self._writer = None

    def _close(self) -> None:
        """The writer is about to free its buffer."""
        self._take_back()
        self._raw.close()

    def _write(self, data: memoryview) -> int:
        """If a signal's handler raises in here, the writer keeps the block, and sends it again."""
        if _address_of(data) != self._address:  # It is too large for the buffer.
            return os.write(1, data)
        size = len(data)
        end = self._sent
        if self._streams.stdout_leads_elsewhere():
            write_all(1, data)
        else:
            self._streams.write_block(end, data)
            end += size
        header = end.to_bytes(UNSENT_HEADER)
        # Python runs no handler between these steps, as none of them is a call.
        self._memory[UNSENT_HEADER:] = _BLANK
        self._memory[:UNSENT_HEADER] = header
        self._sent = end
        self.blocks_sent += 1
        if not self.is_wanted:
            self._field.value = self._own_address
            del self._raw.write, self._raw.close
            self._writer = None
        return size
