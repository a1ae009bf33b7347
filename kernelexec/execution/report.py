"""The text that a model reads: everything in order, plain, and within its budget."""

from __future__ import annotations

from collections.abc import Sequence

from ..result import ErrorInfo, Output
from ..text import clip, plain


def error_text(error: ErrorInfo) -> str:
    """A traceback if the language gave one, and kernelexec's own finding in brackets."""
    if error.name == "OutOfMemory" and error.traceback:
        return f"{error.traceback}\n[{error.message}]"
    return error.traceback or f"[{error.message}]"


def model_text(
    outputs: list[Output], display_texts: dict[int, str], closing: Sequence[str], limit: int, already_cut: int
) -> tuple[str, bool]:
    """Return the text, and whether it had to be cut. The `closing` lines are the last to give way."""
    parts: list[str] = []
    for output in outputs:
        if output["output_type"] == "stream":
            parts.append(output["text"])
        else:
            parts.append(_line_break(parts[-1] if parts else "") + display_texts[id(output)])
    body, ending = plain("".join(parts)), plain("".join(closing))
    if ending:
        body += _line_break(body)
    if len(body) + len(ending) <= limit:
        return body + ending, False
    ending = clip(ending, max(limit // 2, limit - len(body)))
    return clip(body, limit - len(ending), already_cut) + ending, True


def _line_break(text: str) -> str:
    return "\n" if text and not text.endswith("\n") else ""
