"""Jupyter messages: made by jupyter_client, and checked on the way back, as a cell can forge any."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json

from .zmtp import ProtocolError

if TYPE_CHECKING:
    from jupyter_client.session import Session

# A parsed container takes some 30 times the bytes of its JSON.
_MAX_CONTAINERS = 1_000_000
_FIELDS: dict[str, dict[str, type]] = {
    "execute_reply": {"exit_code": int, "ename": str, "evalue": str, "traceback": list, "state_lost": bool},
    "shadow_reply": {"is_shadowed": bool},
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
    size: int


@functools.cache
def session() -> Session:
    from jupyter_client.session import Session

    # No signature is checked: only the kernel has the connection, and a cell could read its key.
    return Session(username="kernelexec")


def request(kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> list[bytes]:
    return session().serialize(session().msg(kind, content, metadata=metadata))


def parse(frames: list[bytes]) -> Message | None:
    """The message, or None if it is too large to parse."""
    try:
        header, _, metadata, body = frames[frames.index(b"<IDS|MSG>") + 2 :][:4]
        if len(header) + len(metadata) > 1 << 16 or body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS:
            return None
        kind, mark = from_json(header)["msg_type"], from_json(metadata).get("mark", 0)
        content = from_json(body, allow_inf_nan=False)
        typed = [(kind, str), (mark, int), (content, dict)]
        typed += [(content[name], wanted) for name, wanted in _FIELDS.get(kind, {}).items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ProtocolError("not a Jupyter message") from error
    if not all(isinstance(value, wanted) for value, wanted in typed):
        raise ProtocolError("a field of the wrong type")
    return Message(kind, content, mark, len(body))
