"""`kernelexec replay`"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..errors import InputError
from ..export.notebook import write_notebook
from ..images.spec import package_name
from ..notebooks import reading
from ..notebooks.replay import Replay
from ..text import plain
from . import options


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


def main(arguments: argparse.Namespace) -> int:
    path: Path = arguments.notebook
    out = arguments.out or (None if arguments.check else path.with_name(f"{path.stem}.executed.ipynb"))
    notebook = reading.read_notebook(path)
    if out:
        options.check_writable(out, is_folder=False)
        if out.exists() and out.samefile(path):
            raise InputError(
                f"--out is the notebook itself. Choose another path: {path} is never written to."
            )
    language = arguments.language = arguments.language or reading.notebook_language(notebook) or "python"
    if isinstance(recorded := reading.record(notebook).get("packages"), list) and recorded:
        # A package that is named on the command line takes the place of the recorded version.
        named = {package_name(requirement) for requirement in arguments.packages or ()}
        kept = [pin for pin in recorded if package_name(str(pin)) not in named]
        arguments.packages = [*kept, *(arguments.packages or ())]
    files = options.given_files(arguments)
    named_files = reading.named_inputs(notebook, path.parent, set(files))
    replay = Replay(
        reading.steps(notebook, language), files | named_files, arguments.check, arguments.allow_errors, _say
    )
    with options.open_interpreter(arguments, spares=0) as box, box.session(files=files) as session:
        try:
            replay.run(session)
        finally:  # After Ctrl-C too, with what has run.
            if out:
                _say(f"Wrote {write_notebook(notebook, out)}")
    diffs = replay.report() if arguments.check else []
    for diff in diffs:
        print(plain(diff))
    if arguments.check and not (diffs or replay.failed):
        _say("The outputs are the stored ones.")
    return 1 if diffs or replay.failed else 0
