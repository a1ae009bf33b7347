"""`kernelexec replay`"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from kernelexec.cli import options
from kernelexec.common.text import plain
from kernelexec.errors import InputError
from kernelexec.export.notebook import write_notebook
from kernelexec.images.spec import package_name
from kernelexec.notebooks import reading
from kernelexec.notebooks.replay import Replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", type=Path, metavar="NOTEBOOK")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="the executed copy (default: NAME.executed.ipynb; none with --check)",
    )
    parser.add_argument(
        "--check", action="store_true", help="show where outputs are not the stored ones, and exit with 1"
    )
    parser.add_argument("--allow-errors", action="store_true", help="carry on after a cell fails")
    options.add_files(parser)
    options.add_url(parser)
    options.add_settings(parser)


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr)


def _output_path(arguments: argparse.Namespace) -> Path | None:
    path: Path = arguments.notebook
    if arguments.check and not arguments.out:
        return None
    out: Path = arguments.out or path.with_name(f"{path.stem}.executed.ipynb")
    options.check_writable(out, is_folder=False)
    if out.exists() and out.samefile(path):
        raise InputError(f"--out is the notebook itself. Choose another path: {path} is never written to.")
    return out


def _packages(recorded: object, named: list[str] | None) -> list[str] | None:
    """A package that is named on the command line takes the place of the recorded version."""
    if not isinstance(recorded, list) or not recorded:
        return named
    replaced = set(map(package_name, named or ()))
    return [*(pin for pin in recorded if package_name(str(pin)) not in replaced), *(named or ())]


def main(arguments: argparse.Namespace) -> int:
    notebook = reading.read_notebook(arguments.notebook)
    out = _output_path(arguments)
    arguments.language = arguments.language or reading.notebook_language(notebook) or "python"
    arguments.packages = _packages(reading.own_metadata(notebook).get("packages"), arguments.packages)
    files = options.given_files(arguments)
    named_files = reading.named_inputs(notebook, arguments.notebook.parent, set(files))
    steps = reading.steps(notebook, arguments.language)
    replay = Replay(steps, files | named_files, _say, check=arguments.check, allow_errors=arguments.allow_errors)

    with options.open_interpreter(arguments, spares=0) as box, box.session(files=files) as session:
        try:
            replay.run(session)
        finally:  # After Ctrl-C too, with what has run.
            if out:
                _say(f"Wrote {write_notebook(notebook, out)}")

    diffs = replay.report() if arguments.check else []
    for diff in diffs:
        print(plain(diff))
    if diffs or replay.has_failed:
        return 1
    if arguments.check:
        _say("The outputs are the stored ones.")
    return 0
