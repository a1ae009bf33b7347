"""What the sandboxes of an interpreter and of each of its workers hold, in memory that they all share."""

from __future__ import annotations

import io
import mmap
import os
import tempfile
from typing import Self

_ROW_BYTES = 8


class Ledger:
    def __init__(self, descriptor: int, row: int) -> None:
        """Each process writes only its own row."""
        self._file = io.FileIO(descriptor)
        self._rows = memoryview(mmap.mmap(descriptor, 0)).cast("q")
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
        self._rows[self._row] = own_bytes
        return sum(self._rows)

    def clear(self, row: int) -> None:
        self._rows[row] = 0

    def close(self) -> None:
        self._file.close()
