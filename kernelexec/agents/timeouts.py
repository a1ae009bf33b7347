"""Finds a timeout in a result, whether ours or the hosted tool's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelexec.agents.answers import Answer
from kernelexec.agents.prompts import TIMEOUT_MARKER
from kernelexec.agents.providers import as_data
from kernelexec.result import CellTimeoutError, Result, Status


def raise_for_timeout(result: Any) -> None:
    """Raise if `result` is or holds a cell that timed out, and otherwise do nothing.

    Args:
        result: A `Result`, an `Answer`, a provider's tool result, the result of Anthropic's hosted tool,
            or a message or list that holds any of these.

    Raises:
        CellTimeoutError: A cell timed out.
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
        detail = _timeout_in(data)
        if detail is not None:
            raise CellTimeoutError(f"The cell timed out. {detail}".strip())
        raise_for_timeout(data.get("content"))


def _timeout_in(block: Mapping[str, Any]) -> str | None:
    """What the block says of its timeout, or None if it has none."""
    kind = str(block.get("type"))
    if kind.endswith("code_execution_result"):
        written = f"{block.get('stdout') or ''}\n{block.get('stderr') or ''}"
        return written.strip() if block.get("return_code") and TIMEOUT_MARKER in written else None
    if block.get("error_code") == "execution_time_exceeded":
        return "execution_time_exceeded"
    is_anthropic_or_mcp = kind.endswith("tool_result") or "is_error" in block
    is_openai = kind == "function_call_output" or block.get("role") == "tool"
    texts = _texts_of(block) if is_anthropic_or_mcp or is_openai else []
    return "\n".join(texts[1:]) if texts[:1] == [TIMEOUT_MARKER] else None


def _texts_of(tool_result: Mapping[str, Any]) -> list[str]:
    content = tool_result.get("content", tool_result.get("output"))
    parts = content if isinstance(content, list) else [{"text": content}]
    return [part["text"] for part in parts if isinstance(part, Mapping) and isinstance(part.get("text"), str)]
