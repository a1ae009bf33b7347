"""The cells that let an exported notebook run in an empty folder, with no kernelexec installed."""

from __future__ import annotations

import base64
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path

from ..result import Input, ToolCall

_LINE = 3000  # bash_kernel types a cell into a terminal, whose lines end at 4,096 bytes.


def magics() -> str:
    return Path(__file__).with_name("magics.py.txt").read_text().rstrip()


def write_inputs(inputs: Sequence[Input], language: str) -> str:
    """Code in `language` that writes the embedded files."""
    lines = ["# The input files."]
    if language == "python":
        lines.append("import base64 as _base64, pathlib as _pathlib")
    for file in inputs:
        text = base64.b64encode(file.data or b"").decode()
        if language == "python":
            path = f"_pathlib.Path({file.name!r})"
            lines.append(f"{path}.parent.mkdir(parents=True, exist_ok=True)")
            lines.append(f"{path}.write_bytes(_base64.b64decode({text!r}));")
        elif language == "r":
            name = json.dumps(f"./{file.name}")
            lines.append(f"dir.create(dirname({name}), FALSE, TRUE)")
            lines.append(f'writeBin(jsonlite::base64_dec("{text}"), {name})')
        else:
            escaped = "".join(
                chr(b) if (chr(b).isalnum() and b < 128) or b in b"./-_" else f"\\{b:03o}"
                for b in file.name.encode()
            )
            name = f"$'./{escaped}'"
            lines.append(f"mkdir -p \"$(dirname {name})\"; base64 -d > {name} <<'-'")
            lines += [*(text[start : start + _LINE] for start in range(0, len(text), _LINE)), "-"]
    return "\n".join(lines)


def recorded_tools(calls: Sequence[ToolCall]) -> str:
    """Python functions that answer as the host's tools did."""
    record = json.dumps([[call.name, call.arguments, call.result, call.error] for call in calls])
    return (
        f"# The host's tools, answering from the record.\n_calls = __import__('json').loads({record!r})\n"
        + textwrap.dedent(
            """
        def _recorded(name):
            async def tool(*positional, **named):
                if len(positional) == 1 and isinstance(positional[0], dict) and not named:
                    positional, named = (), positional[0]
                asked = [name, [list(positional), named] if positional else named]
                found = [call for call in _calls if call[:2] == asked]
                if not found:
                    raise LookupError(f"The notebook has no record of this call to {name}.")
                if len(found) > 1:
                    _calls.remove(found[0])
                if found[0][3]:
                    raise RuntimeError(found[0][3])
                return found[0][2]
            return tool

        globals().update({call[0]: _recorded(call[0]) for call in _calls})"""
        )
    )
