"""`kernelexec replay`"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from ..blocking import Session
from ..errors import InputError
from ..export.notebook import record_result, write_notebook
from ..notebooks import reading
from ..notebooks.comparing import differences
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


def _run(session: Session, steps: list[reading.Step], arguments: argparse.Namespace) -> bool:
    """Run the steps, and put their outputs in their cells. Return whether all was as it should be."""
    passed, stopped, count = True, False, 0
    for done, step in enumerate(steps, 1):
        cell = step.cell
        if step.role == "reset":
            session.reset()
            continue
        if stopped:  # Old outputs must not pass for new ones.
            cell.update(outputs=[], execution_count=None)
            continue
        result = session.run(step.code, language=step.language)
        _say(f"[{done}/{len(steps)}] cell {step.number}: {result.status} in {result.duration_ms:,.0f} ms")
        stored, exact = cell.outputs, "status" in reading.record(cell)
        if not step.role:
            record_result(cell, result, count := count + 1, result.secrets)
        changes = differences(stored, cell.outputs, exact=exact) if arguments.check else []
        if changes:
            passed = False
            print(plain("\n".join([f"Cell {step.number} differs:", *changes])))
        expected = "raises-exception" in cell.metadata.get("tags", ()) or (
            arguments.check and not changes and not step.role
        )
        if result.status != "ok" and not (arguments.allow_errors or (expected and result.status == "error")):
            passed, stopped = False, not arguments.check
            _say(f"Cell {step.number} failed:\n{result.output[-3000:].rstrip()}")
    return passed


def main(arguments: argparse.Namespace) -> int:
    path: Path = arguments.notebook
    out = arguments.out or (None if arguments.check else path.with_name(f"{path.stem}.executed.ipynb"))
    notebook = reading.read_notebook(path)
    if out and out.exists() and out.samefile(path):
        raise InputError(f"--out is the notebook itself. Choose another path: {path} is never written to.")
    language = arguments.language = arguments.language or reading.notebook_language(notebook) or "python"
    files = options.given_files(arguments)
    files |= reading.named_inputs(notebook, path.parent, set(files))
    recorded: dict[str, Any] = {"packages": reading.record(notebook).get("packages") or None}
    with (
        options.open_interpreter(arguments, spares=0, **recorded) as box,
        box.session(files=files) as session,
    ):
        passed = _run(session, reading.steps(notebook, language), arguments)
    if out:
        _say(f"Wrote {write_notebook(notebook, out)}")
    elif passed:
        _say("The outputs are the stored ones.")
    return 0 if passed else 1
