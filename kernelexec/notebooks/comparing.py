"""Tells how a cell's new outputs differ from the stored ones."""

from __future__ import annotations

import base64
import contextlib
import difflib
import hashlib
import io
import re
from collections.abc import Sequence

from ..result import Output
from ..text import is_picture, plain

_MOST_LINES = 2000
# Addresses of objects, and the names of cells' files, are new in each run.
_INCIDENTAL = re.compile(
    r"(?<= at |nt: |de: |er: )0x[0-9a-fA-F]{6,}(?=[>,:;\s])"
    r"|/work/\.cell_\w+\.\w+|/run/cells/cell_\d+\.\w+|/tmp/ipykernel_\d+/\d+\.py"
)


def _picture(kind: str, form: str, exact: bool) -> str:
    """Other kernels draw at other sizes, so only our own pictures are compared by their pixels."""
    from PIL import Image

    with contextlib.suppress(Exception):
        if exact and kind != "image/svg+xml":
            image = Image.open(io.BytesIO(base64.b64decode(form)), formats=("PNG", "JPEG", "GIF", "WEBP"))
            pixels = hashlib.sha256(image.convert("RGBA").tobytes()).hexdigest()[:12]
            return f"[image {image.width}x{image.height} {pixels}]"
    return "[image]"


def _text(output: Output, exact: bool) -> str:
    if output["output_type"] == "stream":
        return str(output["text"])
    if output["output_type"] == "error":
        return (
            f"{output['ename']}: {output['evalue']}\n"
            if exact or output["ename"] not in ("", "ERROR", "ExitCode")
            else "[error]\n"
        )
    data = output["data"]
    if kind := next(filter(is_picture, sorted(data)), None):
        return _picture(kind, data[kind], exact) + "\n"
    if "application/vnd.plotly.v1+json" in data:
        return f"{data['application/vnd.plotly.v1+json'].get('data')}\n"
    text = data.get("text/plain", "")
    # A table's plain text depends on the kernel's width, and an HTML object's says nothing.
    if "text/html" in data and (not exact or not text or text.startswith("<IPython.")):
        text = data["text/html"]
    elif text.startswith("<IPython."):
        text = str({kind: form for kind, form in sorted(data.items()) if kind != "text/plain"})
    return f"{text}\n"


def _lines(outputs: Sequence[Output], exact: bool) -> list[str]:
    text = _INCIDENTAL.sub("...", plain("".join(_text(output, exact) for output in outputs)))
    return text.splitlines()


def differences(stored: Sequence[Output], new: Sequence[Output], *, exact: bool) -> list[str]:
    """A unified diff, or nothing. `exact` says that kernelexec made the stored outputs too."""
    if _lines(stored, exact) == _lines(new, exact):
        return []
    # Where stderr falls among the rest is not always the same.
    before, after = (
        _lines(sorted(outputs, key=lambda o: o.get("name") == "stderr"), exact) for outputs in (stored, new)
    )
    if before == after:
        return []
    same = next(
        (n for n, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]),
        min(len(before), len(after)),
    )
    window = slice(start := max(0, same - 3), start + _MOST_LINES)
    return list(difflib.unified_diff(before[window], after[window], "stored", "now", lineterm=""))
