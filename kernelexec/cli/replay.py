"""`kernelexec replay`"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelexec.api.blocking import Session
from kernelexec.cli import options
from kernelexec.common.text import plain
from kernelexec.config import load_settings
from kernelexec.errors import InputError, KernelExecError
from kernelexec.export.notebook import write_notebook
from kernelexec.images.record import spec_from
from kernelexec.images.spec import package_name
from kernelexec.notebooks import reading
from kernelexec.notebooks.replay import Replay
from kernelexec.notebooks.saving import DEFAULT_FOLDER, FileSaver, limits_for_every_file, may_lack_a_file
from kernelexec.result import Result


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
    parser.add_argument(
        "--files-out",
        type=Path,
        metavar="DIR",
        help=f"where the files that cells write are saved (default: {DEFAULT_FOLDER}; none with --check)",
    )
    parser.add_argument(
        "--recorded-image", action="store_true", help="build and use the image that the notebook records"
    )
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


def _use_recorded_image(arguments: argparse.Namespace, recorded: dict[str, Any]) -> None:
    if arguments.url or arguments.image:
        raise InputError("--recorded-image cannot be used with --url or --image.")
    cache = load_settings(**options.given_settings(arguments)).cache_dir
    arguments.image, pip_entries = spec_from(recorded.get("image_record"), cache)
    arguments.packages = _packages(pip_entries, arguments.packages)  # As wheels, which run nothing to install.


def _described(environment: Mapping[str, Any]) -> str:
    versions = environment.get("versions")
    parts = [f"{name} {version}" for name, version in versions.items()] if isinstance(versions, dict) else []
    details = f" ({', '.join(parts)})" if parts else ""
    return f"{environment.get('image')}{details}"[:300]


@contextlib.contextmanager
def _telling_of_failure() -> Iterator[None]:
    """The executed notebook is still worth having."""
    try:
        yield
    except (OSError, KernelExecError) as error:
        _say(f"The cells' files could not all be saved: {error}. --files-out chooses another folder.")


class _Follower:
    """Saves each cell's files, and tells the user what differs from when the notebook was made."""

    def __init__(self, recorded: dict[str, Any], folder: Path | None, workdir: Path | None) -> None:
        self._saver = FileSaver(folder, workdir=workdir) if folder else None
        self.may_lack_a_file = False
        self._recorded = recorded
        self._sees_folder = workdir is not None
        self._is_first = True
        self._inputs: set[str] = set()  # The files that the export's own cells have written.

    def __call__(self, step: reading.Step, result: Result) -> None:
        if self._is_first:
            self._is_first = False
            self._compare_images(result)
        if step.role:
            self._inputs.update(attachment.name for attachment in result.attachments)
        elif self._saver:
            with _telling_of_failure():
                self._saver.save(result)
        self.may_lack_a_file |= not self._sees_folder and may_lack_a_file(result)

    def end(self, session: Session) -> None:
        if self._saver:
            with _telling_of_failure():
                self._saver.save_at_end(session, self._inputs.union(session.aio.uploaded))
            options.tell_of_saved(list(self._saver.copies.values()))

    def _compare_images(self, result: Result) -> None:
        record = self._recorded.get("image_record")
        if isinstance(record, dict) and result.image_record:
            is_same = record.get("lock") == result.image_record["lock"]
            advice = " To build and use that one, pass --recorded-image."
        else:
            is_same = self._recorded.get("image") in (None, result.environment["image"])
            advice = ""
        if not is_same:
            made_on, running_on = _described(self._recorded), _described(result.environment)
            _say(f"The notebook was made on the image {made_on}, and this is {running_on}.{advice}")


def _files_folder(arguments: argparse.Namespace) -> Path | None:
    folder: Path | None = arguments.files_out or (None if arguments.check else DEFAULT_FOLDER)
    if folder and (arguments.files_out or folder.exists()):
        options.check_writable(folder, is_folder=True)
    return folder


def main(arguments: argparse.Namespace) -> int:
    notebook = reading.read_notebook(arguments.notebook)
    recorded = reading.own_metadata(notebook)
    out = _output_path(arguments)
    arguments.language = arguments.language or reading.notebook_language(notebook) or "python"
    arguments.packages = _packages(recorded.get("packages"), arguments.packages)
    arguments.r_packages = _packages(recorded.get("r_packages"), arguments.r_packages)
    if arguments.recorded_image:
        _use_recorded_image(arguments, recorded)
    files = options.given_files(arguments)
    named_files = reading.named_inputs(notebook, arguments.notebook.parent, set(files))
    steps = reading.steps(notebook, arguments.language)
    workdir = options.local_workdir(arguments)
    if workdir:
        reading.check_inputs_overwrite_nothing(notebook, workdir, set(files))

    with options.open_interpreter(arguments, spares=0) as box:
        settings = box.offer().settings
        follower = _Follower(recorded, _files_folder(arguments), workdir)
        choices = {"check": arguments.check, "allow_errors": arguments.allow_errors}
        replay = Replay(steps, files | named_files, _say, after_cell=follower, **choices)
        with box.session(files=files, **limits_for_every_file(settings)) as session:
            try:
                replay.run(session)
            finally:  # After Ctrl-C too, with what has run.
                if out:
                    _say(f"Wrote {write_notebook(notebook, out)}")
                follower.end(session)
    if replay.has_failed and follower.may_lack_a_file:
        _say("The notebook's folder is not visible to its cells. If one needs a file there, pass --workdir or --file.")

    diffs = replay.report() if arguments.check else []
    for diff in diffs:
        print(plain(diff))
    if diffs or replay.has_failed:
        return 1
    if arguments.check:
        _say("The outputs are the stored ones.")
    return 0
