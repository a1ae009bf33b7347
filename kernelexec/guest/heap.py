"""Arranges a process's memory so that its forks cost less. A fork pays for each page that it first writes to."""

import ctypes
import enum
import gc
import mmap
import os
import re
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from .linux import libc

_ByType = dict[type, list[Any]]
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
_PYTHON_SIZES = range(16, 513, 16)
# The largest first, as a gap is split to serve a smaller one. Below a kB, each size also has gaps of its own.
_C_SIZES = (*(2**power for power in range(16, 10, -1)), *range(1032, 0, -16))
# The gaps are gone once so many bytes come in a row. They may spread over more, as blocks have headers.
_RUN_BYTES, _RUN_SPREAD = 2**13, 2
_MOST_FILLED_BYTES = 2**22
# Python has no call that makes an object immortal, or moves one. In these versions, the first is only a value of the
# object's first field, the count, and a code object is one block that nothing inside it points to.
_KNOWN_VERSIONS = ((3, 12), (3, 13))
_ALIGNMENT = 16
_LARGEST_SMALL_BYTES, _BLOCKS_A_MEGABYTE = 512 - sys.getsizeof(b""), 2000
_kept: list[bytes] = []
_Allocator = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
_malloc, _sbrk = _Allocator(("malloc", libc)), _Allocator(("sbrk", libc))
_python_malloc = _Allocator(("PyObject_Malloc", ctypes.pythonapi))
# What modules are made of. None of these does anything as it is freed.
_PARTS_OF_MODULES = (
    type, types.CodeType, types.FunctionType, types.CellType, types.ModuleType, types.BuiltinFunctionType,
    enum.Enum, re.Pattern, weakref.ref,
)  # fmt: skip
_PLAIN_CONTAINERS = (tuple, frozenset, dict)
_CAN_HOLD_OBJECTS = 1 << 14  # Py_TPFLAGS_HAVE_GC.


def reserve(megabytes: int) -> None:
    """Have Python take so much room for its objects now, in one piece, which huge pages can later cover.

    Taken bit by bit during imports, it would lie between the libraries that they load.
    """
    blocks = [bytes(_LARGEST_SMALL_BYTES) for _ in range(megabytes * _BLOCKS_A_MEGABYTE)]
    _kept.extend(blocks[:: _BLOCKS_A_MEGABYTE // 2])  # Python would give back a megabyte that had nothing in it.


def prepare_for_forks(code_in_use: Sequence[int] = ()) -> None:
    """`code_in_use` has the addresses of code objects that each fork will run."""
    if sys.version_info[:2] in _KNOWN_VERSIONS:
        objects = _all_objects()
        _make_immortal(objects)
        _number_types(objects)
        _gather_code(objects, code_in_use)
        del objects
    gc.freeze()  # A collection in a fork would otherwise copy every page of the heap.
    gc.collect()  # It empties the lists of blocks that Python keeps for reuse, which lie all over the heap.
    _fill_gaps_of_python()
    _fill_gaps_of_c()
    _use_huge_pages()


def _fill_gaps_of_python() -> None:
    """Use up the free blocks that lie scattered among used ones. Each new object would land on another page."""
    for size in _PYTHON_SIZES:
        latest: deque[int] = deque(maxlen=_RUN_BYTES // size)
        for _ in range(_MOST_FILLED_BYTES // size):
            latest.append(_python_malloc(size))
            is_one_run = len(latest) == latest.maxlen and abs(latest[-1] - latest[0]) < _RUN_SPREAD * _RUN_BYTES
            if is_one_run and max(latest) - min(latest) < _RUN_SPREAD * _RUN_BYTES:
                break


def _fill_gaps_of_c() -> None:
    """To use a gap, malloc writes to two others too, as they are in a list. It grows the heap only if none fits."""
    libc.malloc_trim(0)
    end_of_gaps = _sbrk(0) - 2 * mmap.PAGESIZE
    for size in _C_SIZES:
        while 0 < _malloc(size) < end_of_gaps:
            pass


def _all_objects() -> _ByType:
    found: _ByType = defaultdict(list)
    seen: set[int] = set()
    # The collector lists neither strings and code, nor the tuples and dicts that hold only such things.
    reached = [item for item in gc.get_objects() if item is not found and item is not seen]
    while reached:
        newest = []
        for item in reached:
            if id(item) not in seen:
                seen.add(id(item))
                found[type(item)].append(item)
                newest.append(item)
        reached = gc.get_referents(*newest) + [item.co_consts for item in newest if type(item) is types.CodeType]
    return found


def _make_immortal(objects: _ByType) -> None:
    """Merely using an object changes its reference count, unless it is immortal (PEP 683)."""
    immortal_count = ctypes.c_ssize_t.from_address(id(None)).value
    for kind in filter(_lasts_unnoticed, objects):
        for count in map(ctypes.c_ssize_t.from_address, map(id, objects[kind])):
            count.value = immortal_count


def _lasts_unnoticed(kind: type) -> bool:
    """Not so a list or an ordinary instance. A cell may put its own objects in one, and then drop it to free them."""
    if hasattr(kind, "__del__"):
        return False
    is_descriptor = hasattr(kind, "__get__") and kind is not types.MethodType
    is_leaf = not kind.__flags__ & _CAN_HOLD_OBJECTS and not kind.__weakrefoffset__
    return is_descriptor or is_leaf or kind in _PLAIN_CONTAINERS or issubclass(kind, _PARTS_OF_MODULES)


def _number_types(objects: _ByType) -> None:
    """Python would otherwise write a version into each, the first time that it looks up one of its attributes."""
    for kind, items in objects.items():
        for item in items if issubclass(kind, type) else ():
            ctypes.pythonapi.PyUnstable_Type_AssignVersionTag(ctypes.py_object(item))


def _gather_code(objects: _ByType, code_in_use: Sequence[int]) -> None:
    """Python counts branches and calls in the bytecode itself, so a fork would copy a page for each function it runs.

    Those functions are given copies of their code, which lie side by side.
    """
    all_code = {id(code): code for code in objects[types.CodeType]}
    folder = os.path.dirname(__file__)  # What is here builds the sandbox, and no trial runs that.
    own_code = [address for address, code in all_code.items() if code.co_filename.rpartition("/")[0] == folder]
    chosen = {address: all_code[address] for address in (*own_code, *code_in_use) if address in all_code}
    sizes = {address: sys.getsizeof(code) for address, code in chosen.items()}
    place = _malloc(sum(sizes.values()) + len(sizes) * _ALIGNMENT)
    copies = {}
    for address, size in sizes.items():
        copies[address] = ctypes.memmove(place, address, size)
        place += size + -size % _ALIGNMENT
    functions = [function for function in objects[types.FunctionType] if id(function.__code__) in chosen]
    for holder in (*functions, *(code.co_consts for code in chosen.values())):
        _redirect(holder, copies)


def _redirect(holder: object, copies: dict[int, int]) -> None:
    """To assign to `__code__` would stop Python from ever optimising calls of that function again."""
    pointers = (ctypes.c_size_t * (holder.__sizeof__() // ctypes.sizeof(ctypes.c_size_t))).from_address(id(holder))
    for index, pointer in enumerate(pointers):
        if pointer in copies:
            pointers[index] = copies[pointer]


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
