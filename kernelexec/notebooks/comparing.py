"""Tells how a cell's new outputs differ from the stored ones."""

from __future__ import annotations

import base64
import difflib
import hashlib
import io
import logging
import re
from collections.abc import Sequence
from typing import Any

from PIL import Image

from kernelexec.common.telemetry import ignoring
from kernelexec.common.text import plain
from kernelexec.export.entries import Output
from kernelexec.notebooks.r_warnings import bare_warnings

_log = logging.getLogger(__name__)
_CONTEXT_LINES, _MOST_LINES = 3, 2000
_PLOTLY = "application/vnd.plotly.v1+json"
_OBJECT_ADDRESS = r"(?<= at |nt: |de: |er: )0x[0-9a-fA-F]{6,}(?=[>,:;\s])"  # Also after "environment: " and its like.
_CELL_FILE = r"/work/\.cell_\w+\.\w+|/run/cells/cell_\d+\.\w+|/tmp/ipykernel_\d+/\d+\.py"
_NEW_IN_EACH_RUN = re.compile(f"{_OBJECT_ADDRESS}|{_CELL_FILE}")


def differences(stored: Sequence[Output], new: Sequence[Output], *, exact: bool) -> list[str]:
    """A unified diff, or nothing. `exact` says that kernelexec made the stored outputs too."""
    if _lines(stored, exact) == _lines(new, exact):
        return []
    # Where stderr falls among the rest is not always the same.
    before = _lines(sorted(stored, key=_is_stderr), exact)
    after = _lines(sorted(new, key=_is_stderr), exact)
    # A diff takes quadratic time, so it covers only the lines from the first difference on.
    start = max(0, _equal_lines(before, after) - _CONTEXT_LINES)
    window = slice(start, start + _MOST_LINES)
    return list(difflib.unified_diff(before[window], after[window], "stored", "now", lineterm=""))


def _is_stderr(output: Output) -> bool:
    return output.get("name") == "stderr"


def _equal_lines(before: list[str], after: list[str]) -> int:
    count = 0
    while count < min(len(before), len(after)) and before[count] == after[count]:
        count += 1
    return count


def _lines(outputs: Sequence[Output], exact: bool) -> list[str]:
    text = plain("".join(_text(output, exact) for output in outputs))
    return _NEW_IN_EACH_RUN.sub("...", text).splitlines()


def _text(output: Output, exact: bool) -> str:
    if _is_stderr(output) and not exact:
        return bare_warnings(output["text"])
    if output["output_type"] == "stream":
        return str(output["text"])
    if output["output_type"] == "error":
        is_worded_by_kernel = output["ename"] in ("", "ERROR", "ExitCode")  # As in R and Bash.
        return "[error]\n" if is_worded_by_kernel and not exact else f"{output['ename']}: {output['evalue']}\n"
    return _display_text(output["data"], exact) + "\n"


def _display_text(data: dict[str, Any], exact: bool) -> str:
    picture_types = sorted(kind for kind in data if kind.startswith("image/"))
    if picture_types:
        return _picture_text(picture_types[0], data[picture_types[0]], exact)
    if _PLOTLY in data:
        return str(data[_PLOTLY].get("data"))
    text = str(data.get("text/plain", ""))
    says_nothing = text.startswith("<IPython.")
    # A table's plain text depends on the kernel's width.
    if "text/html" in data and (says_nothing or not text or not exact):
        return str(data["text/html"])
    if says_nothing:
        return str({kind: form for kind, form in sorted(data.items()) if kind != "text/plain"})
    return text


def _picture_text(kind: str, form: str, exact: bool) -> str:
    """Other kernels draw at other sizes, so only our own pictures are compared by their pixels."""
    if exact and kind != "image/svg+xml":
        with ignoring(Exception, _log, "reading a picture"):  # Pillow raises many kinds of error for bad data.
            image = Image.open(io.BytesIO(base64.b64decode(form)), formats=("PNG", "JPEG", "GIF", "WEBP"))
            pixels = hashlib.sha256(image.convert("RGBA").tobytes()).hexdigest()[:12]
            return f"[image {image.width}x{image.height} {pixels}]"
    return "[image]"
