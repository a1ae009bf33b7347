"""What the sandboxes of an interpreter and of each of its workers hold, in memory that they all share."""

from __future__ import annotations

import io
import mmap
import os
import struct
import tempfile
from typing import Self

_ROW_BYTES = 16  # What is held, and what has been admitted and may not be there yet.


class Ledger:
    """Each process writes only its own row. It has one row, in private memory, until it is shared."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._use(bytearray(_ROW_BYTES), row=0)

    def _use(self, memory: bytearray | mmap.mmap, row: int) -> None:
        cells = memoryview(memory).cast("q")
        self._held, self._reserved = cells[0::2], cells[1::2]
        self._row = row

    @classmethod
    def joined(cls, descriptor: int, row: int) -> Self:
        """In a worker."""
        ledger = cls()
        ledger._use(mmap.mmap(descriptor, 0), row)
        return ledger

    def share(self, workers: int) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(struct.pack("qq", self._held[0], self._reserved[0]) + bytes(_ROW_BYTES * workers))
            file.flush()
            self._file = io.FileIO(os.dup(file.fileno()))
        self._use(mmap.mmap(self.fileno(), 0), row=0)

    def fileno(self) -> int:
        assert self._file
        return self._file.fileno()

    def total_with(self, own_bytes: int) -> int:
        self._held[self._row] = own_bytes
        return sum(self._held)

    def reserve(self, more_bytes: int) -> None:
        self._reserved[self._row] += more_bytes

    def reserved(self) -> int:
        return sum(self._reserved)

    def clear(self, row: int) -> None:
        self._held[row] = self._reserved[row] = 0

    def close(self) -> None:
        if self._file:
            self._file.close()
