"""What the sandboxes of an interpreter and of each of its workers hold, in memory that they all share."""

from __future__ import annotations

import io
import mmap
import os
import tempfile
from typing import Self

_ROW_BYTES = 16  # What is held, and what has been admitted and may not be there yet.


class Ledger:
    def __init__(self, descriptor: int, row: int) -> None:
        """Each process writes only its own row."""
        self._file = io.FileIO(descriptor)
        cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._held, self._reserved = cells[0::2], cells[1::2]
        self._row = row

    @classmethod
    def new(cls, workers: int) -> Self:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_ROW_BYTES * (1 + workers)))
            file.flush()
            return cls(os.dup(file.fileno()), 0)

    def fileno(self) -> int:
        return self._file.fileno()

    def total_with(self, own_bytes: int) -> int:
        self._held[self._row] = own_bytes
        return sum(self._held)

    def reserve(self, more_bytes: int) -> None:
        self._reserved[self._row] += more_bytes

    def reserved_elsewhere(self) -> int:
        return sum(self._reserved) - self._reserved[self._row]

    def clear(self, row: int) -> None:
        self._held[row] = self._reserved[row] = 0

    def close(self) -> None:
        self._file.close()
