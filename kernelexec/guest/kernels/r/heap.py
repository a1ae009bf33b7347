"""What guest/heap.py does for Python's objects, for R's. A fork pays for each page that it first writes to."""

import ctypes
from collections.abc import Sequence

# Where an object of R 4 has its count of references, and the next object in one of the collector's rings.
_COUNT, _NEXT = 4, 16
_GREATEST_COUNT = 0xFFFF  # R neither raises nor lowers this one. Its own MARK_NOT_MUTABLE sets it.
_ALL_MEMORY = 2**56


def stop_counting_references(libr: ctypes.CDLL, samples: Sequence[int]) -> None:
    """Merely using an object changes its count. One whose count is stuck is only copied before it is changed.

    The collector keeps a ring for each size of object and each age. `samples` are the addresses of old objects.
    """
    memory = memoryview((ctypes.c_char * _ALL_MEMORY).from_address(0)).cast("B")
    counts, pointers = memory.cast("H"), memory.cast("P")
    for first in samples:
        libr.MARK_NOT_MUTABLE(ctypes.c_void_p(first))
        if counts[(first + _COUNT) // counts.itemsize] != _GREATEST_COUNT:
            return  # Another version of R lays its objects out otherwise.
        item = pointers[(first + _NEXT) // pointers.itemsize]
        while item != first:
            counts[(item + _COUNT) // counts.itemsize] = _GREATEST_COUNT
            item = pointers[(item + _NEXT) // pointers.itemsize]
