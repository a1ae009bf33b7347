"""Arranges a process's memory so that its forks cost less. A fork pays for each page that it first writes to."""

import ctypes
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable

from .linux import libc

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
_PYTHON_SIZES = range(16, 513, 16)
_C_SIZES = (4000, 2000, 1000, 520, 250, 120, 56, 24)  # The largest first, as a gap is split to serve a smaller one.
# The gaps are gone once so many bytes come in a row. They may spread over more, as blocks have headers.
_RUN_BYTES, _RUN_SPREAD = 2**13, 2
_MOST_FILLED_BYTES = 2**22
# Python has no call that makes an object immortal. In these, that is only a value of its first field, the count.
_VERSIONS_WITH_PLAIN_COUNTS = ((3, 12), (3, 13))
# What modules are made of. None of these does anything as it is freed.
_LASTING_TYPES = {
    str, bytes, int, float, tuple, frozenset, dict, property, classmethod, staticmethod,
    types.CodeType, types.FunctionType, types.CellType, types.ModuleType, types.BuiltinFunctionType,
    types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType,
}  # fmt: skip


def prepare_for_forks() -> None:
    _make_modules_immortal()
    gc.freeze()  # A collection in a fork would otherwise copy every page of the heap.
    _fill_gaps_of_python_and_c()
    _use_huge_pages()


def _fill_gaps(allocate: Callable[[int], int], sizes: Iterable[int]) -> None:
    """Use up the free blocks that lie scattered among used ones. Each new object would land on another page.

    `allocate` returns the address of a block that is never freed.
    """
    for size in sizes:
        latest: deque[int] = deque(maxlen=_RUN_BYTES // size)
        for _ in range(_MOST_FILLED_BYTES // size):
            latest.append(allocate(size))
            is_one_run = len(latest) == latest.maxlen and abs(latest[-1] - latest[0]) < _RUN_SPREAD * _RUN_BYTES
            if is_one_run and max(latest) - min(latest) < _RUN_SPREAD * _RUN_BYTES:
                break


def _fill_gaps_of_python_and_c() -> None:
    allocator = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    _fill_gaps(allocator(("malloc", libc)), _C_SIZES)
    _fill_gaps(allocator(("PyObject_Malloc", ctypes.pythonapi)), _PYTHON_SIZES)


def _make_modules_immortal() -> None:
    """Merely using an object changes its reference count, unless it is immortal (PEP 683)."""
    if sys.version_info[:2] not in _VERSIONS_WITH_PLAIN_COUNTS:
        return
    immortal_count = ctypes.c_ssize_t.from_address(id(None)).value
    found = {id(item): item for item in gc.get_objects()}
    # The collector lists neither strings and code, nor the tuples and dicts that hold only such things.
    newest = list(found.values())
    while newest:
        constants = [item.co_consts for item in newest if type(item) is types.CodeType]
        parts = {id(part): part for part in gc.get_referents(*newest) + constants}
        newest = [parts[address] for address in parts.keys() - found.keys()]
        found |= parts
    for address, item in found.items():
        if type(item) in _LASTING_TYPES or issubclass(type(item), type):
            ctypes.c_ssize_t.from_address(address).value = immortal_count


def _use_huge_pages() -> None:
    """Where Linux allows it. A fork then has far fewer entries to copy and free."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for addresses, permissions, _offset, _device, _inode, *name in regions:
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            first_whole_page = start + -start % _HUGE_PAGE
            for page in range(first_whole_page, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
