"""The cells that let an exported notebook run in an empty folder, with no kernelexec installed."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..result import Input

_LINE = 3000  # bash_kernel types a cell into a terminal, whose lines end at 4,096 bytes.


# For files that were uploaded later, when a cell may have changed directory.
REMEMBER_FOLDER = {
    "python": 'import os as _os; _os.environ["NOTEBOOK_FOLDER"] = _os.getcwd()',
    "r": "Sys.setenv(NOTEBOOK_FOLDER = getwd())",
    "bash": "NOTEBOOK_FOLDER=$PWD",
}


def _text(name: str) -> str:
    return Path(__file__).with_name(f"{name}.py.txt").read_text().rstrip()


def magics() -> str:
    return _text("magics")


def write_inputs(inputs: Sequence[Input], language: str) -> str:
    """Code in `language` that writes the embedded files."""
    lines = ["# The input files."]
    if language == "python":
        lines.append("import base64 as _base64, os as _os, pathlib as _pathlib")
    for file in inputs:
        text = base64.b64encode(file.data or b"").decode()
        if language == "python":
            path = f"_pathlib.Path(_os.environ.get('NOTEBOOK_FOLDER', '.'), {file.name!r})"
            lines.append(f"{path}.parent.mkdir(parents=True, exist_ok=True)")
            lines.append(f"{path}.write_bytes(_base64.b64decode({text!r}));")
            make_executable = f"{path}.chmod(0o755)"
        elif language == "r":
            name = f'file.path(Sys.getenv("NOTEBOOK_FOLDER", "."), {json.dumps(file.name)})'
            lines.append(f"dir.create(dirname({name}), FALSE, TRUE)")
            lines.append(f'writeBin(jsonlite::base64_dec("{text}"), {name})')
            make_executable = f'invisible(Sys.chmod({name}, "755"))'
        else:
            escaped = "".join(
                chr(b) if (chr(b).isalnum() and b < 128) or b in b"./-_" else f"\\{b:03o}"
                for b in file.name.encode()
            )
            name = f"\"${{NOTEBOOK_FOLDER-.}}\"/$'{escaped}'"
            lines.append(f"mkdir -p \"$(dirname {name})\"; base64 -d > {name} <<'-'")
            lines += [*(text[start : start + _LINE] for start in range(0, len(text), _LINE)), "-"]
            make_executable = f"chmod +x {name}"
        if file.executable:
            lines.append(make_executable)
    return "\n".join(lines)


def recorded_tools(calls: Sequence[Mapping[str, Any]]) -> str:
    """Python functions that answer as the host's tools did."""
    start = "# The host's tools, answering from the record.\nimport json as _json"
    return f"{start}\n_calls = _json.loads({json.dumps(calls)!r})\n\n{_text('recorded_tools')}"
