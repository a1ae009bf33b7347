"""Finds a timeout in a result, whether ours or the hosted tool's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import CellTimeoutError
from ..result import Result, Status
from .answers import Answer
from .providers import as_data
from .wording import TIMEOUT_MARKER


def raise_for_timeout(result: Any) -> None:
    """Raise CellTimeoutError if `result` is or holds a timed-out cell.

    It may be a Result, a provider's tool result, the hosted tool's result, or a message or list of them.
    """
    if isinstance(result, Result):
        if result.status == Status.TIMEOUT:
            result.raise_for_status()
        return
    if isinstance(result, Answer):
        result = {"type": "tool_result", "content": [{"text": text} for text in result.texts]}
    data = as_data(result)
    if isinstance(data, list | tuple):
        for item in data:
            raise_for_timeout(item)
    elif isinstance(data, Mapping):
        if (detail := _timeout_in(data)) is not None:
            raise CellTimeoutError(f"The cell timed out. {detail}".strip())
        raise_for_timeout(data.get("content"))


def _timeout_in(block: Mapping[str, Any]) -> str | None:
    kind = str(block.get("type"))
    if kind.endswith("code_execution_result"):
        written = f"{block.get('stdout') or ''}\n{block.get('stderr') or ''}"
        return written.strip() if block.get("return_code") and TIMEOUT_MARKER in written else None
    if block.get("error_code") == "execution_time_exceeded":
        return "execution_time_exceeded"
    if (
        kind.endswith("tool_result")
        or kind == "function_call_output"
        or block.get("role") == "tool"
        or "is_error" in block
    ):
        content = block.get("content", block.get("output"))
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = [
            part["text"] for part in parts if isinstance(part, Mapping) and isinstance(part.get("text"), str)
        ]
        if texts[:1] == [TIMEOUT_MARKER]:
            return "\n".join(texts[1:])
    return None
