"""Arranges a template's memory so that its forks cost less."""

import ctypes

from .linux import libc

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21


def prepare_for_forks() -> None:
    _use_huge_pages()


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
