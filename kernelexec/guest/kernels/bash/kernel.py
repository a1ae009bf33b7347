"""The Bash kernel: bash_kernel's identity, completion and display helpers, on pipes instead of a terminal."""

import base64
import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Any

from bash_kernel.display import CONTENT_DATA_PREFIXES, build_cmds, extract_contents
from bash_kernel.kernel import BashKernel

from ... import linux
from ...supervisor import REPORT_POSITION
from .. import usage
from ..base import Cell, CellKernel, Outcome
from ..streams import set_aside

_HERE = Path(__file__).parent
_STATE = Path("/run/bash-state")
_STOPPED = Path("/run/bash-stopped")
# bash_kernel's helpers print a line that names a file. Here it goes to the kernel, which answers once
# the display is out.
_HELPERS = build_cmds().replace(">&2", '>&"$__kernel_reports"; builtin read -r -u "$__kernel_answers" _')


# Traps that are cleared inside a function come back when it returns.
_END_OF_CELL = (
    "{ __kernel_status=$?; \\builtin trap - ERR DEBUG RETURN; \\set --; __kernel_done; } &>/dev/null"
)


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    read, write = map(set_aside, ends)
    for end in ends:
        os.close(end)
    return read, write


class PipedBashKernel(CellKernel, BashKernel):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._known_display_ids: set[str] = set()
        self._prelude = f"{_HELPERS}\n{(_HERE / 'prelude.sh').read_text()}"
        self._shell: subprocess.Popen[bytes] | None = None
        self.bashwrapper = self

    def _start_bash(self) -> None:
        """The shell starts with the first cell, which tells whether it has to outlast that cell."""

    def enter(self, request: dict[str, Any]) -> None:
        self._reports, reports = _pipe()
        answers, self._answers = _pipe()
        self._passed = {"reports": reports, "answers": answers, "out": set_aside(1), "err": set_aside(2)}
        names = "".join(f"__kernel_{name}={number}\n" for name, number in self._passed.items())
        self._prelude = f"{names}__kernel_state={_STATE}\n__kernel_stopped={_STOPPED}\n{self._prelude}"
        _STATE.unlink(missing_ok=True)
        for number in (signal.SIGINT, REPORT_POSITION):
            signal.signal(number, self._interrupt)
        self._interruptible = False
        self._woken = linux.wake_on_signals()

    def _interrupt(self, *_: Any) -> None:
        # The shell can tell its line only once the running command has ended, so both signals interrupt.
        if self._shell and self._interruptible:
            self._interruptible = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGINT)

    def add_tool(self, name: str, description: str) -> None:
        # A program, so that xargs can call it too.
        with contextlib.suppress(FileExistsError):
            os.makedirs("/run/bin", exist_ok=True)
            os.symlink(_HERE / "tool.sh", f"/run/bin/{name}")
        self._prelude += (
            f'function {name} {{ /run/bin/{name} "$@"; }}\n'  # Or a builtin of that name would win.
        )

    def _spawn(self, script: str, *descriptors: int) -> None:
        prelude = Path("/run/bash-prelude")
        prelude.write_text(self._prelude)
        # A saved state has the variables, and knows which of them were unset.
        env = {} if _STATE.exists() else os.environ
        self._shell = subprocess.Popen(
            ["bash", script],
            executable="/usr/bin/bash",
            env={**env, "BASH_ENV": str(prelude)},
            pass_fds=[*self._passed.values(), *descriptors],
            process_group=0,  # So that `kill 0` in a script spares the kernel.
        )

    def _tell_shell(self, line: str) -> None:
        if self._shell and self._shell.poll() is not None:
            self._forget_shell()
        if not self._shell:
            script, self._commands = _pipe()
            self._spawn(f"/dev/fd/{script}", script)
            os.close(script)
            line = f"exec {script}<&-; __kernel_keep_state; . {_STATE} 2>/dev/null; >{_STATE}\n{line}"
        os.write(self._commands, f"{line}\n{_END_OF_CELL}\n".encode())

    def _forget_shell(self) -> None:
        os.close(self._commands)
        self._shell = None

    def run_cell(self, cell: Cell) -> Outcome:
        path, code, last = cell.path, cell.code, cell.is_last
        if last and not self._shell:
            self._spawn(str(path))  # With nothing to keep, the cell simply is a script.
        else:
            # Through `builtin`, strict mode still holds inside the && list, which spares the shell a second
            # run of the ERR trap. The redirections are undone afterwards, along with any by `exec`.
            self._tell_shell(
                f"BASH_ARGV0={path}; {{ builtin source {path} && :; }} >&$__kernel_out 2>&$__kernel_err"
            )
        self._interruptible = True
        self.started()
        status = self._wait()
        self._interruptible = False
        if not last and ">(" in code:  # Only a cell with a process substitution is worth the wait.
            usage.wait_for_busy_processes()
        line = None
        if status and _STOPPED.exists():
            if line := _line_of(_STOPPED.read_text(errors="replace"), code):
                self.write_position(path, line)
            _STOPPED.unlink()
        if last or self._shell is None or self._shell.returncode is None:
            return Outcome(status, line=line)
        self._forget_shell()
        saved = _STATE.exists() and _STATE.stat().st_size > 0
        if not saved:
            _STATE.unlink(missing_ok=True)
        return Outcome(status, state_lost=not saved, line=line)

    def _wait(self) -> int:
        """Serve displays until the shell reports the cell's end, or exits."""
        assert self._shell
        pending = b""
        while self._shell.poll() is None:
            if self._woken in select.select([self._reports, self._woken], [], [])[0]:
                os.read(self._woken, 1 << 10)
                continue
            *lines, pending = (pending + os.read(self._reports, 1 << 16)).split(b"\n")
            for line in lines:
                if line.isdigit():
                    return int(line)
                self._display(line.decode(errors="replace"))
                os.write(self._answers, b"\n")
        return self._shell.returncode

    def _display(self, line: str) -> None:
        try:
            (content,) = extract_contents(line + "\n")[1]
        except Exception:
            self.streams.write_error(
                b"display: the input is not a PNG, JPEG, GIF or WebP image, or UTF-8 text\n"
            )
            return
        if "transient" in content:
            self._send_content_to_display_id(content)
        else:
            self.display(content["data"])

    def run_command(self, command: str) -> str:
        """What bash_kernel's completion calls, with the user's unfinished word at the end."""
        options, _, word = command.rpartition(" ")
        self._tell_shell(f"{options} -- {shlex.quote(word)} >/run/bash-completions 2>/dev/null")
        self._wait()
        return Path("/run/bash-completions").read_text(errors="replace")


def _line_of(command: str, code: str) -> int | None:
    """The one line of `code` that has `command`. Bash respaces commands, and spells redirections its own way."""
    wanted = "".join(re.split(r"\s\d?[<>&]|\n", command)[0].split())
    lines = [(number, "".join(line.split())) for number, line in enumerate(code.split("\n"), 1)]
    whole = [number for number, line in lines if line == wanted]
    found = whole or [number for number, line in lines if wanted in line and not line.startswith("#")]
    return found[0] if len(found) == 1 else None


def _image(filename: str) -> dict[str, Any]:
    """bash_kernel's own reader turns JPEG away."""
    import filetype  # type: ignore[import-not-found]

    data = Path(filename).read_bytes()
    os.unlink(filename)
    return {"data": {filetype.image_match(data).mime: base64.b64encode(data).decode()}, "metadata": {}}


def create() -> PipedBashKernel:
    next(kind for kind in CONTENT_DATA_PREFIXES.values() if kind["capability"] == "image")[
        "display_data_fn"
    ] = _image
    return PipedBashKernel()
