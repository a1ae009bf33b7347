"""Runs one program under bubblewrap, and explains bubblewrap's own failures."""

from __future__ import annotations

import subprocess

from kernelexec.errors import SandboxError
from kernelexec.images.program import ENVIRONMENT, Program
from kernelexec.sandbox.bubblewrap import arguments
from kernelexec.sandbox.diagnosis import blocked_because

# bwrap has one exit code for every failure. These are the steps of its own that a host can forbid.
_FORBIDDEN_STEPS = ("namespace", "uid map", "proc", "loopback")


class BlockedError(SandboxError):
    """This machine does not let bubblewrap make its namespaces."""


def failure_from(output: str) -> SandboxError:
    """`output` is from bwrap or from our own code, and never from a cell."""
    if "bwrap:" in output and any(step in output for step in _FORBIDDEN_STEPS):
        cause = blocked_because() or "user namespaces are not allowed here. Run `kernelexec doctor`."
        return BlockedError(f"Cannot create a sandbox: {cause}\n({output.strip()})")
    return SandboxError(f"Cannot create a sandbox: {output.strip() or 'its process was killed'}")


def run_program(program: Program) -> tuple[int, str]:
    done = subprocess.run(
        [*arguments.bwrap(program.root), *arguments.one_off(program)],
        env={**ENVIRONMENT, **program.env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode and done.stdout.startswith("bwrap:"):
        raise failure_from(done.stdout)
    return done.returncode, done.stdout
