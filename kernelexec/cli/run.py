"""`kernelexec run`"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any, TextIO

from kernelexec.cli import options
from kernelexec.common.languages import find_language, language_of_file
from kernelexec.common.reading import read_text, reading
from kernelexec.common.text import MAX_CODE_BYTES, TerminalFilter, check_code
from kernelexec.errors import InputError
from kernelexec.execution.source import MOST_STDIN_BYTES
from kernelexec.notebooks.saving import DEFAULT_FOLDER, unsaved
from kernelexec.result import Chunk

_RENDER = "invisible(rmarkdown::render(commandArgs(trailingOnly = TRUE)[[1L]], quiet = TRUE))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (FILE | -c CODE) [-- ARGUMENT ...]"
    source = parser.add_mutually_exclusive_group()
    source.add_argument("path", nargs="?", metavar="FILE", help="a .py, .R, .sh or .Rmd file, or - for standard input")
    source.add_argument("-c", dest="code", help="the code itself")
    parser.add_argument("--stdin", metavar="FILE", help="the cell's standard input, or - to pass on this command's")
    parser.add_argument("--script", action="store_true", help="no last value or magics, and any traceback on stderr")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON, attachments included")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"where attachments are saved (default: {DEFAULT_FOLDER})"
    )
    options.add_files(parser)
    options.add_url(parser)
    options.add_settings(parser)


def _read_stdin(arguments: argparse.Namespace) -> bytes | None:
    if arguments.stdin is None:
        return None
    if arguments.stdin == arguments.path == "-":
        raise InputError("The code and --stdin cannot both come from standard input.")
    with reading(arguments.stdin), sys.stdin.buffer if arguments.stdin == "-" else open(arguments.stdin, "rb") as file:
        return file.read(MOST_STDIN_BYTES + 1)


def _read_cell(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `run`. This also sets the language, if a file's name implies one."""
    words = list(arguments.after_dashes)
    if arguments.code is None and arguments.path is None:
        if not words:
            raise InputError("Name a FILE to run, or give the code with -c.")
        arguments.path = words.pop(0)
    cell = {"args": words, "stdin": _read_stdin(arguments), "files": options.given_files(arguments)}
    if arguments.code is not None:
        return cell | {"code": arguments.code}
    path = Path("/dev/stdin" if arguments.path == "-" else arguments.path)
    if path.suffix.lower() == ".ipynb":
        raise InputError(f"{path} is a notebook. Run it with `kernelexec replay`.")
    text = read_text(path, MAX_CODE_BYTES + 1)
    if path.suffix.lower() == ".rmd":
        arguments.language = "r"
        return _rendering(path, text, cell, arguments)
    language = language_of_file(path.suffix)
    arguments.language = arguments.language or (language and language.name)
    name = _name_in_workdir(path, arguments)
    if arguments.script and language and name:  # Where it lies, so that it finds the files beside it.
        program = (find_language(arguments.language) or language).program
        arguments.language = "bash"
        return cell | {"code": f'exec {program} "$@"', "args": [f"./{name}", *words]}
    return cell | {"code": text}


def _name_in_workdir(path: Path, arguments: argparse.Namespace) -> str | None:
    workdir = options.local_workdir(arguments)
    return str(path.resolve().relative_to(workdir)) if workdir and path.resolve().is_relative_to(workdir) else None


def _rendering(path: Path, text: str, cell: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """The cell that renders an R Markdown file. The file's name is its first argument, and so is never code."""
    name = _name_in_workdir(path, arguments)
    if name is None and options.local_workdir(arguments):
        raise InputError(f"{path} is not in the workdir, where it would be rendered.")
    if name is None:
        name = path.name
        cell["files"][name] = check_code(text)
    return cell | {"code": _RENDER, "args": [f"./{name}", *cell["args"]]}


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
    def __init__(self, *, is_script: bool) -> None:
        self._is_script = is_script
        self._stdout = _Stream(sys.stdout)
        self._stderr = _Stream(sys.stderr)
        self._last_display = ""

    def __call__(self, chunk: Chunk) -> None:
        if not chunk or (chunk.kind == "update" and chunk == self._last_display):
            return
        if self._is_script and chunk.output and chunk.output.get("ename") == "ExitCode":
            return  # An interpreter says nothing of its exit code.
        if chunk.output:
            self._last_display = chunk
        stream = self._stderr if chunk.kind in ("stderr", "error", "notice") else self._stdout
        stream.write(chunk)


def main(arguments: argparse.Namespace) -> int:
    cell = _read_cell(arguments)
    folder = arguments.out or (None if arguments.json else DEFAULT_FOLDER)
    if arguments.out or (folder and folder.exists()):
        options.check_writable(folder or DEFAULT_FOLDER, is_folder=True)
    printer = None if arguments.json else _Printer(is_script=arguments.script)
    with options.open_interpreter(arguments, spares=0) as box:
        result = box.run(**cell, script=arguments.script, on_output=printer)
    if arguments.json:
        print(json.dumps(result.to_dict()))
    if folder:
        options.tell_of_saved(
            [attachment.save(folder) for attachment in unsaved(result, options.local_workdir(arguments))]
        )
    return result.exit_code
