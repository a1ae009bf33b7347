"""What JSON costs in memory once it is parsed, which can be thirty times its length. Nothing here parses it."""

from __future__ import annotations

import re
import sys
from typing import Any

from pydantic_core import to_json

# In bytes, for the object that each mark stands for and the place that holds it.
_MARK_COSTS = {b"[": 72, b"{": 200, b",": 40, b":": 30}
_QUOTE_COST = 25
_SMALL_COST = 2**16  # Below this, an estimate that is too high does no harm.
_MOST_QUOTES = 4_000_000
_WIDEST_CHARACTER = 4
_WIDE_CHARACTER = re.compile(rb"\xf0|\\ud8")
_UNESCAPED_QUOTE = re.compile(rb'"(?<!\\")')
_COUNTED_BYTES = 2**16
_CONTAINERS = (dict, list)
_DEPTH_WALKED, _ITEMS_WALKED = 3, 100  # That reaches the forms of a cell's displays.


def structure_cost(encoded: bytes) -> int:
    """Of its lists, objects and values, less the characters of its strings."""
    cost = _cost_of_marks(encoded) + _QUOTE_COST * _count(encoded, b'"')
    if cost < _SMALL_COST:
        return cost
    # A mark within a string is only text.
    unescaped = encoded.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes = unescaped.count(b'"')
    if quotes > _MOST_QUOTES:  # Telling them apart would itself take much memory.
        return cost
    return _cost_of_marks(b"".join(unescaped.split(b'"')[::2])) + _QUOTE_COST * quotes


def _cost_of_marks(encoded: bytes) -> int:
    return sum(cost * _count(encoded, mark) for mark, cost in _MARK_COSTS.items())


def _count(encoded: bytes, mark: bytes) -> int:
    """To find the next mark is many times quicker than to count, and a file in base64 has none."""
    count = 0
    start = encoded.find(mark)
    while start >= 0:
        count += encoded.count(mark, start, start + _COUNTED_BYTES)
        start = encoded.find(mark, start + _COUNTED_BYTES)
    return count


def text_cost(encoded: bytes) -> int:
    """Of the characters of its strings."""
    # One emoji makes Python keep every character of its string in four bytes.
    has_wide_character = b"\xf0" in encoded or b"\\ud8" in encoded
    return len(encoded) * (_WIDEST_CHARACTER if has_wide_character else 1)


def text_cost_by_string(encoded: bytes) -> int:
    """For a parser that does not first decode the whole text, so that an emoji widens only its own string."""
    if text_cost(encoded) == len(encoded):
        return len(encoded)
    wide_bytes = end = 0
    while wide := _WIDE_CHARACTER.search(encoded, end):
        # Neither quote can lie within a string, though they may enclose several.
        start = max(end, encoded.rfind(b':"', end, wide.start()))
        closing = _UNESCAPED_QUOTE.search(encoded, wide.end())
        end = closing.end() if closing else len(encoded)
        wide_bytes += end - start
    return len(encoded) + wide_bytes * (_WIDEST_CHARACTER - 1)


def parsed_cost(encoded: bytes) -> int:
    return structure_cost(encoded) + text_cost(encoded)


def cost_of(value: Any, depth: int = 0) -> int:
    """For a value of JSON's types. A string knows its size, and a large structure is quicker encoded than walked."""
    if not isinstance(value, _CONTAINERS):
        return sys.getsizeof(value)
    if depth > _DEPTH_WALKED or len(value) > _ITEMS_WALKED:
        return parsed_cost(to_json(value, inf_nan_mode="null"))
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return sys.getsizeof(value) + sum(cost_of(part, depth + 1) for part in parts)
