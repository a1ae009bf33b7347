"""Runs a notebook's cells in a session, and puts the new outputs in their place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..blocking import Session
from ..export.notebook import record_result
from ..result import Chunk, Output, Result
from .comparing import differences
from .reading import Step, record

# An export's cells that a reset would undo.
_LASTING_ROLES = ("tools", "folder")


@dataclass
class Replay:
    steps: list[Step]
    named_files: Mapping[str, Path]
    check: bool
    allow_errors: bool
    say: Callable[[str], None]
    failed: bool = False
    _stored: dict[int, list[Output]] = field(default_factory=dict)
    _exact: set[int] = field(default_factory=set)
    _displays: dict[str, list[Output]] = field(default_factory=dict)

    def run(self, session: Session) -> None:
        # Cleared first, so that old outputs cannot pass for new ones if the run ends early.
        for step in self.steps:
            if not step.role:
                self._stored[step.number] = step.cell.outputs
                self._exact |= {step.number} if "status" in record(step.cell) else set()
                step.cell.update(outputs=[], execution_count=None)
        count = 0
        for done, step in enumerate(self.steps, 1):
            if step.role == "reset":
                session.reset()
                for earlier in (earlier for earlier in self.steps if earlier.role in _LASTING_ROLES):
                    session.run(earlier.code, language=earlier.language)
            elif step.role == "named-inputs":
                session.upload(
                    {
                        name: path
                        for name, path in self.named_files.items()
                        if name in record(step.cell).get("files", ())
                    }
                )
            else:
                result = self._run_cell(session, step, count := count + (not step.role))
                self.say(
                    f"[{done}/{len(self.steps)}] cell {step.number}: {result.status} in {result.duration_ms:,.0f} ms"
                )
                if result.status != "ok" and not (self.allow_errors or self._was_expected(step, result)):
                    self.failed = True
                    self.say(f"Cell {step.number} failed:\n{result.output[-3000:].rstrip()}")
                    if not self.check:
                        return

    def _run_cell(self, session: Session, step: Step, count: int) -> Result:
        shown: dict[str, Any] = {}

        def follow_updates(chunk: Chunk) -> None:
            if chunk.output and (identity := chunk.output.get("transient", {}).get("display_id")):
                shown[identity] = chunk.output["data"]

        result = session.run(step.code, language=step.language, on_output=follow_updates)
        if not step.role:
            record_result(step.cell, result, count, result.secrets)
            # Jupyter lets a cell update the displays of earlier ones. An export keeps each as its cell left it.
            for identity, data in shown.items() if step.number not in self._exact else ():
                outputs = self._displays.setdefault(identity, [])
                for output in outputs:
                    output["data"] = data
                outputs += [output for output in step.cell.outputs if output.get("data") == data][:1]
        return result

    def _was_expected(self, step: Step, result: Result) -> bool:
        as_stored = self.check and not step.role and not self._differences(step)
        return result.status == "error" and (
            as_stored or "raises-exception" in step.cell.metadata.get("tags", ())
        )

    def _differences(self, step: Step) -> list[str]:
        return differences(self._stored[step.number], step.cell.outputs, exact=step.number in self._exact)

    def report(self) -> list[str]:
        """A diff for each cell whose outputs are not the stored ones."""
        found = ((step.number, self._differences(step)) for step in self.steps if not step.role)
        return ["\n".join([f"Cell {number} differs:", *lines]) for number, lines in found if lines]
