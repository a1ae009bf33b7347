"""The Bash kernel: bash_kernel's identity, completion and display helpers, on pipes instead of a terminal."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bash_kernel.display import extract_contents
from bash_kernel.kernel import BashKernel

from ... import linux
from ...constants import REPORT_POSITION
from .. import usage
from ..base import Cell, CellKernel, Outcome
from ..snapshots.journal import Journal
from ..snapshots.parts import Part
from ..snapshots.steps import SavedState, SaveState
from ..snapshots.worker import Attempt
from ..standard_input import STDIN_FILE
from ..streams import set_aside
from . import patches, startup, state
from .interrupting import RECHECK_SECONDS, Interruption

_HERE = Path(__file__).parent
_TOOLS = Path("/run/bin")
_HIDE_CELL = 'builtin eval "$__kernel_hide_cell"'
_READ_SIZE = 1 << 16
# Traps that are cleared inside a function come back when it returns. A backslash keeps an alias away.
_END_OF_CELL = r"{ __kernel_status=$?; \builtin trap - ERR DEBUG RETURN; \set --; __kernel_done; } &>/dev/null"


class _OwnFiles(NamedTuple):
    """Where a kernel and its shell leave things for each other. A sandbox may have several of both."""

    prelude: Path
    saved_state: Path
    interrupted_command: Path
    answer: Path
    script: Path
    earlier_variables: Path


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    read_end, write_end = map(set_aside, ends)
    for end in ends:
        os.close(end)
    return read_end, write_end


def _command_for(cell: Cell) -> str:
    """What a session's shell is told."""
    words = shlex.join([str(cell.path), *cell.args])
    # The redirections are undone afterwards, along with any by `exec`.
    redirections = ">&$__kernel_out 2>&$__kernel_err" + (f" <{STDIN_FILE}" if cell.has_stdin else "")
    # Through `builtin`, strict mode still holds inside the && list, which saves a second run of the ERR trap.
    return f"BASH_ARGV0={cell.path}; {_HIDE_CELL}; {{ builtin source {words} && :; }} {redirections}"


class PipedBashKernel(CellKernel, BashKernel):  # type: ignore[misc]
    trial_cell = "echo"

    def __init__(self) -> None:
        super().__init__()
        self._known_display_ids: set[str] = set()
        self._prelude = f"{patches.helper_functions()}\n{(_HERE / 'prelude.sh').read_text()}"
        self._shell: subprocess.Popen[bytes] | None = None
        self._is_interruptible = False
        self._interruption: Interruption | None = None
        self._has_kernels_trap = False  # For interrupts. What a cell's own trap starts must be let finish.
        self._has_run_cell = False
        self._is_restored = False
        self._cell_path = Path()
        self._hidden_file: BinaryIO | None = None
        self.bashwrapper = self  # bash_kernel's completion calls its `run_command`.

    def _start_bash(self) -> None:
        """The shell starts with the first cell, which tells whether it has to outlast that cell."""

    def enter(self, request: dict[str, Any]) -> None:
        self._files = _OwnFiles(*(Path(f"/run/bash-{request['token']}-{name}") for name in _OwnFiles._fields))
        self._reports, reports_for_shell = _pipe()
        answers_for_shell, self._answers = _pipe()
        self._passed = {
            "reports": reports_for_shell,
            "answers": answers_for_shell,
            "out": set_aside(1),
            "err": set_aside(2),
        }
        variables = self._passed | {"state": self._files.saved_state, "stopped": self._files.interrupted_command}
        self._prelude = "".join(f"__kernel_{name}={value}\n" for name, value in variables.items()) + self._prelude
        for number in (signal.SIGINT, REPORT_POSITION):
            signal.signal(number, self._interrupt)
        self._signals = linux.wake_on_signals()

    def _interrupt(self, *_: Any) -> None:
        # The shell can tell its line only once the running command has ended, so both signals interrupt.
        if self._shell and self._is_interruptible:
            self._is_interruptible = False
            self._interruption = Interruption(self._shell.pid)

    def add_tool(self, name: str, description: str) -> None:
        """As a program, so that xargs can call it, and as a function, or a builtin of that name would win."""
        program = _TOOLS / name
        _TOOLS.mkdir(exist_ok=True)
        if not program.is_symlink():
            program.symlink_to(_HERE / "tool.sh")
        self._prelude += f'function {name} {{ {program} "$@"; }}\n'

    @contextlib.contextmanager
    def variables_for_one_cell(self, variables: dict[str, str]) -> Iterator[None]:
        """The earlier values wait in a file, as the cell may end the shell."""
        names = " ".join(variables)
        self._files.script.write_text(
            f"builtin export {shlex.join(f'{name}={text}' for name, text in variables.items())}"
        )
        self._run_own(
            f"builtin declare -p {names} >|{self._files.earlier_variables}; builtin source {self._files.script}"
        )
        self._files.script.unlink()
        try:
            yield
        finally:
            self._run_own(f"builtin unset -v {names}; builtin source {self._files.earlier_variables}")

    def own_pids(self) -> list[int]:
        return [*super().own_pids(), *([self._shell.pid] if self._shell else [])]

    def prepare_save(self, attempt: Attempt) -> SaveState:
        self._run_own(f"( builtin source {_HERE / 'describe.sh'} )")
        items = state.items_in(self._files.answer.read_bytes())
        self._files.answer.unlink()
        return lambda _: SavedState({"items": items}, [name for name, _ in items if name.isidentifier()])

    def restore_state(self, part: Part, journal: Journal, lost: dict[str, str]) -> None:
        self._is_restored = True
        items = state.without_masked(part, lost)
        self._files.script.write_bytes(state.script_for(items))
        failed = self._output_of(f"builtin source {self._files.script}").split()
        self._files.script.unlink()
        lost |= {items[int(number)][0]: "the shell could not set it again" for number in failed}

    def run_cell(self, cell: Cell) -> Outcome:
        self._cell_path = cell.path
        if self._hidden_file:
            self._hidden_file.close()
        first = "" if self._has_run_cell else startup.commands(reads_file=not self._is_restored)
        self._has_run_cell = True
        if cell.is_last and not self._shell:
            self._prelude += f"{first}\n"
            if not cell.is_script:
                self._prelude += f"{_HIDE_CELL}\n"
            self._spawn([str(cell.path), *cell.args])  # With nothing to keep, the cell simply is a script.
        else:
            self._tell_shell(first + _command_for(cell))
            self._has_kernels_trap = True
        self._is_interruptible = True
        self.started()
        outcome = Outcome(self._wait())
        self._is_interruptible = False
        self._interruption = None
        if outcome.exit_code:
            outcome.line = self._report_interrupted_line(cell)
        if cell.is_last:
            self._files.prelude.unlink(missing_ok=True)  # A session may run any number of scripts.
        else:
            outcome.state_lost = self._settle_session(cell)
        return outcome

    def _report_interrupted_line(self, cell: Cell) -> int | None:
        if not self._files.interrupted_command.exists():
            return None
        line = _line_of(self._files.interrupted_command.read_text(errors="replace"), cell.code)
        self._files.interrupted_command.unlink()
        if line:
            self.write_position(cell.path, line)
        return line

    def _settle_session(self, cell: Cell) -> bool:
        """Return whether the shell has gone without saving its state."""
        if ">(" in cell.code:  # Only a cell with a process substitution is worth the wait.
            usage.wait_for_busy_processes()
        if self._shell is None or self._shell.returncode is None:
            return False
        self._forget_shell()
        if self._files.saved_state.exists() and self._files.saved_state.stat().st_size > 0:
            return False
        self._files.saved_state.unlink(missing_ok=True)
        return True

    def _spawn(self, arguments: list[str], *descriptors: int, stdin: int | None = None) -> None:
        self._files.prelude.write_text(self._prelude)
        # A saved state knows which variables were unset.
        env = {} if self._files.saved_state.exists() else startup.other_variables()
        self._shell = subprocess.Popen(
            ["bash", *arguments],
            stdin=stdin,
            executable="/usr/bin/bash",
            env={**env, "BASH_ENV": str(self._files.prelude)},
            pass_fds=[*self._passed.values(), *descriptors],
            process_group=0,  # So that `kill 0` in a script spares the kernel.
        )

    def _tell_shell(self, line: str) -> None:
        if self._shell and self._shell.poll() is not None:
            self._forget_shell()
        if not self._shell:
            script, self._commands = _pipe()
            self._spawn([f"/dev/fd/{script}"], script, stdin=subprocess.DEVNULL)
            os.close(script)
            # The state is emptied once it is read, so that a shell that never saves is seen to have lost it.
            saved = self._files.saved_state
            start = f"exec {script}<&-; builtin source {_HERE / 'session.sh'}; __kernel_keep_state"
            line = f"{start}; . {saved} 2>/dev/null; >{saved}\n{line}"
        os.write(self._commands, f"{line}\n{_END_OF_CELL}\n".encode())

    def _forget_shell(self) -> None:
        os.close(self._commands)
        self._shell = None

    def _wait(self) -> int:
        """Serve displays until the shell reports the cell's exit code, or exits."""
        assert self._shell
        unfinished = b""
        while self._shell.poll() is None:
            pause = RECHECK_SECONDS if self._interruption else None
            readable, _, _ = select.select([self._reports, self._signals], [], [], pause)
            if not readable:
                self._repeat_interrupt()
                continue
            if self._signals in readable:
                os.read(self._signals, _READ_SIZE)
                continue
            *lines, unfinished = (unfinished + os.read(self._reports, _READ_SIZE)).split(b"\n")
            for line in lines:
                if line.isdigit():
                    return int(line)
                if line == b"opened":
                    self._hide_cell_file()
                elif line == b"trapped":
                    self._has_kernels_trap = False
                else:
                    self._display(line.decode(errors="replace"))
                os.write(self._answers, b"\n")
        return self._shell.returncode

    def _repeat_interrupt(self) -> None:
        if self._interruption and self._has_kernels_trap and not self._files.interrupted_command.exists():
            self._interruption.repeat_where_missed()

    def _hide_cell_file(self) -> None:
        with contextlib.suppress(OSError):  # A subshell has removed it, or the folder is read-only.
            # Held open, or its room would come free as the shell ends, and a full disk would not look full.
            self._hidden_file = self._cell_path.open("rb")
            self._cell_path.unlink()

    def _display(self, line: str) -> None:
        try:
            _, (content,) = extract_contents(line + "\n")
        except Exception:  # bash_kernel raises whatever its readers do.
            self.streams.write_error(b"display: the input is not a PNG, JPEG, GIF or WebP image, or UTF-8 text\n")
            return
        if "transient" in content:
            self._send_content_to_display_id(content)
        else:
            self.display(content["data"])

    def help_for(self, code: str, cursor: int) -> str:
        """What the shell knows of the line's command. A program's own help would mean running it."""
        start = code.rfind("\n", 0, cursor) + 1
        last_command = re.split(r"[|;&(]", code[start:cursor])[-1] + code[cursor:].partition("\n")[0]
        name = shlex.quote(next(iter(last_command.split()), ""))
        return self._output_of(
            f"builtin type -- {name} && [[ $(builtin type -t -- {name}) != f* ]] && builtin help -- {name}"
        )

    def run_command(self, command: str) -> str:
        """`command` is a `compgen`, with the user's unfinished word at the end."""
        options, _, word = command.rpartition(" ")
        return self._output_of(f"{options} -- {shlex.quote(word)}")

    def _run_own(self, command: str) -> None:
        self._tell_shell(f"{{ {command}; }} >|{self._files.answer} 2>/dev/null")
        self._wait()

    def _output_of(self, command: str) -> str:
        self._run_own(command)
        return self._files.answer.read_text(errors="replace")


def _line_of(command: str, code: str) -> int | None:
    """The one line of `code` that has `command`. Bash respaces commands, and spells redirections its own way."""
    before_redirection = re.split(r"\s\d?[<>&]|\n", command)[0]
    wanted = "".join(before_redirection.split())
    lines = {number: "".join(line.split()) for number, line in enumerate(code.split("\n"), 1)}
    equal = [number for number, line in lines.items() if line == wanted]
    containing = [number for number, line in lines.items() if wanted in line and not line.startswith("#")]
    found = equal or containing
    return found[0] if len(found) == 1 else None


def create() -> PipedBashKernel:
    patches.accept_jpeg()
    return PipedBashKernel()
