"""Jupyter messages. Those from a kernel are checked, as a cell can forge any."""

from __future__ import annotations

import itertools
import json
from typing import Any, NamedTuple

from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost
from kernelexec.execution.zmtp import ProtocolError

_DELIMITER = b"<IDS|MSG>"
_numbers = itertools.count()
_LONGEST_HEADERS = 1 << 16
_FIELDS: dict[str, dict[str, type]] = {
    "execute_reply": {"exit_code": int, "ename": str, "evalue": str, "traceback": list, "state_lost": bool},
    "shadow_reply": {"is_shadowed": bool},
    "replaced_reply": {"modules": list},
    "snapshot_reply": {"lost": dict, "pids": list, "libraries": list, "names": list, "size": int, "error": str},
    "limits_reply": {"limits": list},
    "inspect_reply": {"text": str},
    "complete_reply": {"matches": list},
    "display_data": {"data": dict},
    "update_display_data": {"data": dict},
    "execute_result": {"data": dict},
    "stream": {"name": str, "text": str},
}


class Message(NamedTuple):
    kind: str
    content: dict[str, Any]
    mark: int
    size: int  # What its content costs in memory.


def request(kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> list[bytes]:
    """It has no signature: only the kernel has the connection, and a cell could read the key."""
    header = {"msg_id": str(next(_numbers)), "msg_type": kind, "session": "", "username": "", "version": "5.4"}
    return [_DELIMITER, b"", *(json.dumps(part).encode() for part in (header, {}, metadata, content))]


def _parsed(text: bytes) -> Any:
    """By default pydantic keeps the last 16,384 short strings, which would be ids and users' output."""
    return from_json(text, allow_inf_nan=False, cache_strings="keys")


def parse(frames: list[bytes], room: int) -> Message | None:
    """The message, or None if it would take more than `room` bytes of memory."""
    try:
        _signature, header, _parent, metadata, body, *_ = frames[frames.index(_DELIMITER) + 1 :]
        cost = parsed_cost(body)
        if len(header) + len(metadata) > _LONGEST_HEADERS or cost > room:
            return None
        kind = _parsed(header)["msg_type"]
        mark = _parsed(metadata).get("mark", 0)
        content = _parsed(body)
        expected = [(kind, str), (mark, int), (content, dict)]
        expected += [(content[name], wanted) for name, wanted in _FIELDS.get(kind, {}).items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ProtocolError("not a Jupyter message") from error
    if not all(isinstance(value, wanted) for value, wanted in expected):
        raise ProtocolError("a field of the wrong type")
    return Message(kind, content, mark, cost)
