"""A call: one cell, after which the sandbox goes."""

from __future__ import annotations

from dataclasses import replace

from kernelexec.backends.local.claimed import ClaimedSandbox, NeverRanError
from kernelexec.config import Settings
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result, Status

_KILLED = "It did not stop when interrupted, and was killed. Data that it had not written out is lost."


async def run_call(sandbox: ClaimedSandbox, source: Source, settings: Settings, listener: Listener | None) -> Result:
    sandbox.kernels.forget_dead()
    if not sandbox.is_alive:
        raise NeverRanError("Cannot create a sandbox: it was killed before the cell began.")
    run = await sandbox.execute(source, settings, listener, in_session=False, is_last=True)
    if run.outcome.status == Status.CRASHED and not sandbox.can_have_had_effect(run):
        raise NeverRanError("Cannot create a sandbox: its kernel was killed before the cell began.")
    if run.is_still_running:
        run.transcript.add_notice(_KILLED)
    # Nothing may outlive the deadline, nor go on writing while many files are read.
    if run.was_interrupted or not sandbox.workspace.files.are_few():
        await sandbox.shut_down()
    run.outcome = replace(run.outcome, lost=frozenset())  # A call has no state to lose.
    return await sandbox.collect(run)
