"""The steps that the host asks of a kernel, to save or restore its state and the sandbox's files."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...constants import WORKSPACE
from .. import cell_file
from . import files, process_state, processes
from .journal import Journal
from .parts import Part, reason_for
from .worker import Attempt, Report, write_part

_OTHER_FOLDERS = ("/tmp", "/home/user", "/dev/shm")
_EMPTY_REPORT: Report = {"lost": {}, "pids": [], "libraries": [], "names": [], "size": 0, "error": ""}
_MOST_NAMES, _LONGEST_TEXT = 10_000, 500


@dataclass
class SavedState:
    index: dict[str, Any]
    names: list[str] = field(default_factory=list)  # Of the variables.
    libraries: list[str] = field(default_factory=list)  # Those in use, so that the host can choose a template.


SaveState = Callable[[Attempt], SavedState]


class Stateful(Protocol):
    variables_at_start: dict[bytes, bytes]

    def own_pids(self) -> list[int]: ...

    def prepare_save(self, attempt: Attempt) -> SaveState: ...

    def restore_state(self, part: Part, journal: Journal, lost: dict[str, str]) -> None: ...


def take_step(kernel: Stateful, request: dict[str, Any]) -> Report:
    try:
        report = _EMPTY_REPORT | _STEPS[request["do"]](kernel, request)
    except Exception as error:  # Such as the limit on processes. It is not worth the session.
        report = _EMPTY_REPORT | {"error": reason_for(error)}
    lost = {_presentable(name): _presentable(reason) for name, reason in report["lost"].items()}
    names = list(map(_presentable, report["names"][:_MOST_NAMES]))
    return report | {"lost": lost, "names": names, "error": _presentable(report["error"])}


def _presentable(text: str) -> str:
    """A name may not be UTF-8, and an error's message may be of any length."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


def _name_own_processes(kernel: Stateful, _: dict[str, Any]) -> Report:
    return {"pids": kernel.own_pids()}


def _save_state(kernel: Stateful, request: dict[str, Any]) -> Report:
    def write(save_state: SaveState, attempt: Attempt) -> Report:
        process = process_state.describe(kernel.variables_at_start)
        saved = save_state(attempt)
        attempt.begin("")
        attempt.writer.finish(saved.index | {"process": process})
        return {
            "lost": attempt.left_out,
            "names": saved.names,
            "libraries": saved.libraries,
            "size": attempt.writer.size,
        }

    report = write_part(request, lambda attempt: functools.partial(write, kernel.prepare_save(attempt)))
    return report | {"pids": kernel.own_pids()}


def _save_files(_: Stateful, request: dict[str, Any]) -> Report:
    tops = [*_OTHER_FOLDERS] if request["has_workdir"] else [WORKSPACE, *_OTHER_FOLDERS]

    def write(attempt: Attempt) -> Report:
        packer = files.Packer(attempt.writer, passed_over=[cell_file.latest()])
        with processes.others_held_still():
            commands = processes.running_commands(request["own_pids"])
            for top in tops:
                packer.add_tree(top)
        attempt.writer.finish({"entries": packer.entries})
        lost = packer.lost | dict.fromkeys(commands, "a running process cannot be saved")
        has_files = any(path.startswith(f"{WORKSPACE}/") for _, path, *_ in packer.entries)
        return {"lost": lost, "size": attempt.writer.size, "has_workspace_files": has_files}

    return write_part(request, lambda _: write)


def _restore_files(_: Stateful, request: dict[str, Any]) -> Report:
    return {"lost": files.unpack(Part(request))}


def _restore_state(kernel: Stateful, request: dict[str, Any]) -> Report:
    lost: dict[str, str] = {}
    part = Part(request)
    with open(os.devnull, "wb") as nowhere:  # What loading prints belongs to no cell. The kernel undoes this.
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    with contextlib.closing(Journal(request["patience"])) as journal:
        process_state.restore(part, lost)
        kernel.restore_state(part, journal, lost)
    return {"lost": lost}


_STEPS = {
    "name_own_processes": _name_own_processes,
    "save_state": _save_state,
    "save_files": _save_files,
    "restore_files": _restore_files,
    "restore_state": _restore_state,
}
