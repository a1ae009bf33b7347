"""Jupyter messages: made by jupyter_client, and checked on the way back, as a cell can forge any."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost
from kernelexec.common.threads import in_thread
from kernelexec.execution.zmtp import ProtocolError

if TYPE_CHECKING:
    from jupyter_client.session import Session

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


@functools.cache
def _session() -> Session:
    from jupyter_client.session import Session

    # No signature is checked: only the kernel has the connection, and a cell could read its key.
    return Session(username="kernelexec")


async def load() -> None:
    """Import jupyter_client off the loop, if that has not been done."""
    if not _session.cache_info().currsize:
        await in_thread(_session)


def request(kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> list[bytes]:
    return _session().serialize(_session().msg(kind, content, metadata=metadata))


def parse(frames: list[bytes], room: int) -> Message | None:
    """The message, or None if it would take more than `room` bytes of memory."""
    try:
        _signature, header, _parent, metadata, body, *_ = frames[frames.index(b"<IDS|MSG>") + 1 :]
        cost = parsed_cost(body)
        if len(header) + len(metadata) > _LONGEST_HEADERS or cost > room:
            return None
        kind = from_json(header)["msg_type"]
        mark = from_json(metadata).get("mark", 0)
        content = from_json(body, allow_inf_nan=False)
        expected = [(kind, str), (mark, int), (content, dict)]
        expected += [(content[name], wanted) for name, wanted in _FIELDS.get(kind, {}).items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ProtocolError("not a Jupyter message") from error
    if not all(isinstance(value, wanted) for value, wanted in expected):
        raise ProtocolError("a field of the wrong type")
    return Message(kind, content, mark, cost)
