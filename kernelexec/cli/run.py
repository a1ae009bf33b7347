"""`kernelexec run`"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TextIO

from kernelexec.cli import options
from kernelexec.common.languages import language_of_file
from kernelexec.common.reading import read_text
from kernelexec.common.text import MAX_CODE_BYTES, TerminalFilter
from kernelexec.errors import InputError
from kernelexec.result import Chunk, Result

_DEFAULT_OUT = Path("kernelexec-output")
_PATHS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("script", nargs="?", metavar="FILE", help="a .py, .R or .sh file, or - for standard input")
    source.add_argument("-c", dest="code", help="the code itself")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON, attachments included")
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
    language = language_of_file(path.suffix)
    return read_text(path, MAX_CODE_BYTES + 1), language.name if language else None


class _Stream:
    """One of the terminal's two."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._filter = TerminalFilter()
        self._line_is_open = False

    def write(self, chunk: Chunk) -> None:
        needs_own_line = chunk.kind not in ("stdout", "stderr")
        start = "\n" if needs_own_line and self._line_is_open else ""
        self._file.buffer.write((start + self._filter.feed(chunk)).encode(errors="replace"))
        self._file.buffer.flush()
        self._line_is_open = not chunk.endswith("\n")


class _Printer:
    def __init__(self) -> None:
        self._stdout = _Stream(sys.stdout)
        self._stderr = _Stream(sys.stderr)
        self._last_display = ""

    def __call__(self, chunk: Chunk) -> None:
        if not chunk or (chunk.kind == "update" and chunk == self._last_display):
            return
        if chunk.output:
            self._last_display = chunk
        stream = self._stderr if chunk.kind in ("stderr", "error", "notice") else self._stdout
        stream.write(chunk)


def _save(result: Result, folder: Path) -> None:
    paths = [str(attachment.save(folder)) for attachment in result.attachments]
    for path in paths[:_PATHS_SHOWN]:
        print(f"Saved {path if path.isprintable() else ascii(path)}", file=sys.stderr)
    if len(paths) > _PATHS_SHOWN:
        print(f"Saved {len(paths) - _PATHS_SHOWN:,} more in {folder}", file=sys.stderr)


def main(arguments: argparse.Namespace) -> int:
    code, language = _read_cell(arguments)
    arguments.language = arguments.language or language
    folder = arguments.out or (None if arguments.json else _DEFAULT_OUT)
    if arguments.out or (folder and folder.exists()):
        options.check_writable(folder or _DEFAULT_OUT, is_folder=True)
    with options.open_interpreter(arguments, spares=0) as box:
        result = box.run(code, files=options.given_files(arguments), on_output=None if arguments.json else _Printer())
    if arguments.json:
        print(json.dumps(result.to_dict()))
    if folder:
        _save(result, folder)
    return result.exit_code
