"""A cell that has run, as a notebook's code cell."""

from __future__ import annotations

import base64
import datetime
from typing import Any

from kernelexec.common.languages import LANGUAGES
from kernelexec.export.entries import CellRecord
from kernelexec.export.redaction import Redactor

_INTERRUPTED = 130


def code_cell(record: CellRecord, number: int, redactor: Redactor, *, mixed: bool) -> dict[str, Any]:
    source = record.code
    magic = LANGUAGES[record.language].notebook.magic
    if mixed and magic:
        source = magic + (source if source.strip() else "# empty")  # IPython refuses a magic with no body.
    cell: dict[str, Any] = {"cell_type": "code", "source": source, "metadata": {}}
    fill_in_run(cell, record, number, redactor)
    tags = _tags(record)
    if tags:
        cell["metadata"]["tags"] = tags
    return cell


def fill_in_run(cell: dict[str, Any], record: CellRecord, number: int, redactor: Redactor) -> None:
    """Give a code cell the outputs, timings and status of a run."""
    outputs = [redactor.fields(output) for output in record.outputs]
    for output in outputs:
        if "execution_count" in output:
            output["execution_count"] = number
    cell.update(execution_count=number, outputs=outputs)

    start = datetime.datetime.fromtimestamp(record.started_at, datetime.UTC)
    end = start + datetime.timedelta(milliseconds=record.duration_ms)
    cell["metadata"]["execution"] = {"iopub.execute_input": start.isoformat(), "shell.execute_reply": end.isoformat()}

    own_metadata = {name: getattr(record, name) for name in ("language", "exit_code", "duration_ms", "status")}
    if record.invocation:
        own_metadata["invocation"] = invocation_without_secrets(record.invocation, redactor)
    if record.tool_calls:
        own_metadata["tool_calls"] = [redactor.fields(call) for call in record.tool_calls]
    cell["metadata"]["kernelexec"] = own_metadata


def invocation_without_secrets(invocation: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    kept = {name: redactor.value(value) for name, value in invocation.items() if name != "stdin_base64"}
    binary = invocation.get("stdin_base64")
    if binary:
        kept |= {"lacks_stdin": True} if redactor.found_in(base64.b64decode(binary)) else {"stdin_base64": binary}
    return kept


def _tags(record: CellRecord) -> list[str]:
    """A cell that would hang a stock kernel, or end it, is skipped. One that raises there is let through."""
    if record.status == "timeout":
        return ["timed-out", "skip-execution"]
    if record.status in ("crashed", "out_of_memory") or record.exit_code == _INTERRUPTED or _ends_kernel(record):
        return ["failed", "skip-execution"]
    if record.status == "error":
        return ["failed", "raises-exception"]
    raises_on_exit = LANGUAGES[record.language].notebook.raises_on_exit
    return ["raises-exception"] if raises_on_exit and raises_on_exit.search(record.code) else []


def _ends_kernel(record: CellRecord) -> bool:
    pattern = LANGUAGES[record.language].notebook.ends_kernel
    has_exited = record.error_name in (None, "ExitCode") and (record.state_lost or record.exit_code != 0)
    return bool(has_exited and pattern and pattern.search(record.code))
