"""`kernelexec run`"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from ..config import read_text
from ..errors import InputError
from ..inputs import MAX_CODE_BYTES
from ..result import Chunk, Result
from ..text import TerminalFilter
from . import options

_LANGUAGES = {".py": "python", ".r": "r", ".sh": "bash", ".bash": "bash"}
_DEFAULT_OUT = Path("kernelexec-output")
_PATHS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "script", nargs="?", metavar="FILE", help="a .py, .R or .sh file, or - for standard input"
    )
    source.add_argument("-c", dest="code", help="the code itself")
    parser.add_argument(
        "--json", action="store_true", help="print the whole result as JSON, attachments included"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"where attachments are saved (default: {_DEFAULT_OUT})"
    )
    options.add_files(parser)
    options.add_url(parser)
    options.add_settings(parser)


def _read_cell(arguments: argparse.Namespace) -> tuple[str, str | None]:
    """The code, and the language that its file's name implies."""
    if arguments.code is not None:
        return arguments.code, None
    path = Path("/dev/stdin" if arguments.script == "-" else arguments.script)
    if path.suffix.lower() == ".ipynb":
        raise InputError(f"{path} is a notebook. Run it with `kernelexec replay`.")
    return read_text(path, MAX_CODE_BYTES + 1), _LANGUAGES.get(path.suffix.lower())


class _Printer:
    def __init__(self) -> None:
        self._filters = {False: TerminalFilter(), True: TerminalFilter()}
        self._line_is_open = {False: False, True: False}
        self._last_shown = ""

    def __call__(self, chunk: Chunk) -> None:
        if not chunk or (chunk.kind == "update" and chunk == self._last_shown):
            return
        self._last_shown = chunk if chunk.output else self._last_shown
        is_error = chunk.kind in ("stderr", "error", "notice")
        file = sys.stderr if is_error else sys.stdout
        start = "\n" if self._line_is_open[is_error] and chunk.kind not in ("stdout", "stderr") else ""
        file.buffer.write((start + self._filters[is_error].feed(chunk)).encode(errors="replace"))
        file.buffer.flush()
        self._line_is_open[is_error] = not chunk.endswith("\n")


def _save(result: Result, folder: Path) -> None:
    for number, attachment in enumerate(result.attachments):
        path = str(attachment.save(folder))
        if number < _PATHS_SHOWN:
            print(f"Saved {path if path.isprintable() else ascii(path)}", file=sys.stderr)
    if (rest := len(result.attachments) - _PATHS_SHOWN) > 0:
        print(f"Saved {rest:,} more in {folder}", file=sys.stderr)


def main(arguments: argparse.Namespace) -> int:
    code, language = _read_cell(arguments)
    arguments.language = arguments.language or language
    folder = arguments.out or (None if arguments.json else _DEFAULT_OUT)
    if arguments.out or (folder and folder.exists()):
        options.check_writable(folder or _DEFAULT_OUT, is_folder=True)
    with options.open_interpreter(arguments, spares=0) as box:
        result = box.run(
            code, files=options.given_files(arguments), on_output=None if arguments.json else _Printer()
        )
    if arguments.json:
        print(json.dumps(result.to_dict()))
    if folder:
        _save(result, folder)
    return result.exit_code
