"""Runs a notebook's cells in a session, and puts the new outputs in their place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernelexec.api.blocking import Session
from kernelexec.errors import NotebookError
from kernelexec.execution.source import keywords_of
from kernelexec.export.code_cells import fill_in_run
from kernelexec.export.entries import Output
from kernelexec.export.redaction import Redactor
from kernelexec.notebooks.comparing import differences
from kernelexec.notebooks.reading import Step, own_metadata
from kernelexec.result import Chunk, Result, Status, cell_record

_ROLES_UNDONE_BY_RESET = ("tools", "folder")
_FAILURE_CHARACTERS = 3000


class Replay:
    def __init__(
        self,
        steps: list[Step],
        named_files: Mapping[str, Path],
        say: Callable[[str], None],
        *,
        check: bool,
        allow_errors: bool,
        after_cell: Callable[[Step, Result], None],
    ) -> None:
        self._after_cell = after_cell
        self.has_failed = False
        self._steps = steps
        self._named_files = named_files
        self._say = say
        self._check = check
        self._allow_errors = allow_errors
        self._user_steps = [step for step in steps if not step.role]
        self._stored_outputs = {step.number: step.cell.outputs for step in self._user_steps}
        self._run_by_us = {step.number for step in self._user_steps if "status" in own_metadata(step.cell)}
        self._displays_by_id: dict[str, list[Output]] = {}
        self._execution_counts = itertools.count(1)

    def run(self, session: Session) -> None:
        # Cleared first, so that old outputs cannot pass for new ones if the run ends early.
        for step in self._user_steps:
            step.cell.update(outputs=[], execution_count=None)
        for position, step in enumerate(self._steps, 1):
            if step.role == "reset":
                self._reset(session)
            elif step.role == "install":
                added = own_metadata(step.cell)
                session.install(added.get("packages"), r_packages=added.get("r_packages"))
            elif step.role == "named-inputs":
                names = own_metadata(step.cell).get("files", ())
                session.upload({name: path for name, path in self._named_files.items() if name in names})
            else:
                self._run_and_judge(session, step, position)
            if self.has_failed and not self._check:
                return

    def _reset(self, session: Session) -> None:
        session.reset()
        for step in self._steps:
            if step.role in _ROLES_UNDONE_BY_RESET:
                session.run(step.code, language=step.language)

    def _run_and_judge(self, session: Session, step: Step, position: int) -> None:
        result = self._run_cell(session, step)
        progress = f"[{position}/{len(self._steps)}]"
        self._say(f"{progress} cell {step.number}: {result.status} in {result.duration_ms:,.0f} ms")
        if result.status != Status.OK and not (self._allow_errors or self._was_expected(step, result)):
            self.has_failed = True
            self._say(f"Cell {step.number} failed:\n{result.output[-_FAILURE_CHARACTERS:].rstrip()}")
        self._after_cell(step, result)

    def _run_cell(self, session: Session, step: Step) -> Result:
        latest_by_id: dict[str, Any] = {}

        def follow_updates(chunk: Chunk) -> None:
            if chunk.output and "transient" in chunk.output:
                latest_by_id[chunk.output["transient"]["display_id"]] = chunk.output["data"]

        result = session.run(step.code, language=step.language, on_output=follow_updates, **self._invocation(step))
        if not step.role:
            fill_in_run(step.cell, cell_record(result), next(self._execution_counts), Redactor(result.secrets))
            if step.number not in self._run_by_us:  # An export keeps each display as its own cell left it.
                self._update_earlier_displays(step, latest_by_id)
        return result

    def _invocation(self, step: Step) -> dict[str, Any]:
        recorded = own_metadata(step.cell).get("invocation", {})
        if not isinstance(recorded, dict):
            raise NotebookError(f"The record of cell {step.number}'s stdin and arguments is broken.")
        if recorded.get("lacks_stdin"):
            self._say(f"Cell {step.number} was given standard input that the notebook does not hold.")
        return keywords_of(recorded)

    def _update_earlier_displays(self, step: Step, latest_by_id: dict[str, Any]) -> None:
        """Jupyter lets a cell update the displays of earlier ones."""
        for display_id, data in latest_by_id.items():
            displays = self._displays_by_id.setdefault(display_id, [])
            for output in displays:
                output["data"] = data
            displays += [output for output in step.cell.outputs if output.get("data") == data][:1]

    def _was_expected(self, step: Step, result: Result) -> bool:
        is_as_stored = self._check and not step.role and not self._differences(step)
        is_tagged = "raises-exception" in step.cell.metadata.get("tags", ())
        return result.status == Status.ERROR and (is_as_stored or is_tagged)

    def _differences(self, step: Step) -> list[str]:
        return differences(self._stored_outputs[step.number], step.cell.outputs, exact=step.number in self._run_by_us)

    def report(self) -> list[str]:
        """A diff for each cell whose outputs are not the stored ones."""
        diffs = {step.number: self._differences(step) for step in self._user_steps}
        return ["\n".join([f"Cell {number} differs:", *lines]) for number, lines in diffs.items() if lines]
