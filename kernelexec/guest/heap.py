"""Arranges a process's memory so that its forks cost less. A fork pays for each page that it first writes to."""

import ctypes
import gc
import sys
import types

from .linux import libc

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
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
    _use_huge_pages()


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
