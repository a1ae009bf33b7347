"""Encodes a large value as JSON one piece at a time, so that it is never in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from kernelexec.common.sizes import KIB

Encode = Callable[[Any], bytes]  # It must put no spaces between the marks.
_PIECE_CHARACTERS = 512 * KIB
_VALUE_CHARACTERS = 32  # What a key, a number or an empty value counts for.
_DEEPEST = 10  # That reaches the forms of a notebook's displays, and stays far from Python's limit on recursion.


def json_pieces(value: Any, encode: Encode, depth: int = 0) -> Iterator[bytes]:
    """Joined, they are `encode(value)`."""
    if depth > _DEEPEST or _is_small(value):
        yield encode(value)
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), _PIECE_CHARACTERS):
            yield encode(value[start : start + _PIECE_CHARACTERS])[1:-1]
        yield b'"'
    else:
        opening, closing = (b"{", b"}") if isinstance(value, dict) else (b"[", b"]")
        yield opening
        yield from _members(value, encode, depth)
        yield closing


def _members(container: Any, encode: Encode, depth: int) -> Iterator[bytes]:
    """What stands between its brackets. It is halved until each part is small, or is a single member."""
    if _is_small(container):
        yield encode(container)[1:-1]
    elif len(container) > 1:
        first, second = _halves(container)
        yield from _members(first, encode, depth)
        yield b","
        yield from _members(second, encode, depth)
    elif isinstance(container, dict):
        ((key, member),) = container.items()
        yield encode({key: 0})[1:-2]  # The key and its colon.
        yield from json_pieces(member, encode, depth + 1)
    else:
        yield from json_pieces(container[0], encode, depth + 1)


def _halves(container: Any) -> tuple[Any, Any]:
    middle = len(container) // 2
    if isinstance(container, dict):
        items = list(container.items())
        return dict(items[:middle]), dict(items[middle:])
    return container[:middle], container[middle:]


def _is_small(value: Any) -> bool:
    room = _PIECE_CHARACTERS
    unseen = [value]
    for item in unseen:
        if isinstance(item, str):
            room -= len(item)
        elif isinstance(item, dict | list):
            room -= _VALUE_CHARACTERS * len(item)
            if room >= 0:
                unseen += item.values() if isinstance(item, dict) else item
        if room < 0:
            return False
    return True
