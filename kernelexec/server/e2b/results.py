"""What a cell puts out, as the lines of JSON that `run_code` reads."""

from __future__ import annotations

import time
from typing import Any

from kernelexec.execution.values import VALUES_FORM, read_values, table_in
from kernelexec.result import Chunk, ErrorInfo
from kernelexec.server.bodies import as_json

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
_TOO_LARGE = "[A result has no data, json or chart, as its values are over max_table_cells or 16 MiB, or are odd.]\n"


def line(kind: str, **fields: Any) -> bytes:
    """The Python SDK also takes these three characters for the end of a line."""
    encoded = as_json({"type": kind, **fields})
    for character in "" if encoded.isascii() else "\x85\u2028\u2029":
        encoded = encoded.replace(character.encode(), b"\\u%04x" % ord(character))
    return encoded + b"\n"


def _text_line(stream: str, text: str) -> bytes:
    return line(stream, text=text, timestamp=time.time_ns())


def error_line(error: ErrorInfo) -> bytes:
    traceback = error.traceback or f"{error.name}: {error.message}"
    return line("error", name=error.name, value=error.message, traceback=traceback)


def lines_for(chunk: Chunk) -> bytes:
    """The error comes with the result instead. The protocol has no way to update or clear what it has sent."""
    if chunk.kind == "display" and chunk.output:
        return _result_lines(chunk.output)
    if chunk.kind in ("stdout", "stderr", "notice"):
        return _text_line("stdout" if chunk.kind == "stdout" else "stderr", str(chunk))
    return b""


def _result_lines(output: dict[str, Any]) -> bytes:
    forms = dict(output["data"])
    values = read_values(forms.pop(VALUES_FORM, "{}"))
    fields = {name: forms.pop(mime_type) for mime_type, name in _FIELDS.items() if mime_type in forms}
    if "text" in fields:
        fields["text"] = _without_quotes(fields["text"])
    fields |= {name: values[name] for name in ("json", "chart") if name in values}
    table = table_in(values)
    if table and not table.truncated:
        fields["data"] = table.columns
    is_main_result = output["output_type"] == "execute_result"
    lacks_values = values.get("is_left_out") or (table and table.truncated)
    notice = _text_line("stderr", _TOO_LARGE) if lacks_values else b""
    return line("result", is_main_result=is_main_result, extra=forms, **fields) + notice


def _without_quotes(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text
