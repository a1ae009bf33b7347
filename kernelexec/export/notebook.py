"""Builds and writes the notebook. docs/notebooks.md describes its metadata."""

from __future__ import annotations

import datetime
import itertools
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import nbformat

from ..config import LANGUAGE_NAMES
from ..errors import NotebookError
from ..result import Input, Result, Status
from . import setup_cells
from .history import Entry
from .redaction import SHORTEST_IN_CODE, Redactor

FORMAT_VERSION = 1
KERNELS = {"python": "python3", "r": "ir", "bash": "bash"}
MAGICS = {"r": "%%R\n", "bash": "%%bash\n"}
LANGUAGE_INFO = {
    "python": {"name": "python", "mimetype": "text/x-python", "file_extension": ".py"},
    "r": {"name": "R", "mimetype": "text/x-r-source", "file_extension": ".r"},
    "bash": {"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh", "codemirror_mode": "shell"},
}
_ENDS_KERNEL = {"python": re.compile(r"\b_exit\("), "r": re.compile(r"\bq(uit)?\(")}
_RAISES_EXIT = re.compile(r"\bexit\(|\bSystemExit\b|\bunittest\.main\(")


def build_notebook(entries: Sequence[Entry]) -> dict[str, Any]:
    results = [entry for entry in entries if isinstance(entry, Result)]
    hidden = {name: value for result in results for name, value in result.secrets.items()}
    languages = {result.language for result in results}
    language = min(languages) if len(languages) == 1 else "python"
    mixed = len(languages) > 1
    in_code = Redactor(hidden, SHORTEST_IN_CODE)
    in_output = Redactor(hidden)
    calls = [in_output.fields(asdict(call)) for result in results for call in result.tool_calls]
    environment = results[-1].environment if results else {}

    cells = [_setup(setup_cells.magics(), "magics")] if mixed else []
    if packages := environment.get("packages"):
        cells.append(
            _note(
                f"These packages were added to the image:\n\n    pip install {' '.join(packages)}", "packages"
            )
        )
    if calls and language == "python":
        cells.append(_setup(setup_cells.recorded_tools(calls), "tools"))
    if any(
        isinstance(entry, Input)
        for entry in itertools.dropwhile(lambda e: not isinstance(e, Result), entries)
    ):
        cells.append(_setup(setup_cells.REMEMBER_FOLDER[language], "folder"))
    inputs: list[Input] = []
    numbers = itertools.count(1)
    for are_inputs, alike in itertools.groupby(entries, key=lambda entry: isinstance(entry, Input)):
        group = list(alike)
        if are_inputs:
            files = [_unless_secret(file, in_code) for file in group if isinstance(file, Input)]
            inputs += files
            cells += _input_cells(files, language)
            continue
        for entry in group:
            if isinstance(entry, Result):
                cells.append(_code(entry, next(numbers), hidden, mixed=mixed))
            else:
                cells.append(
                    _note(entry)
                    if isinstance(entry, str)
                    else _note("*The session was reset here.*", "reset")
                )
    for number, cell in enumerate(cells, 1):
        cell["id"] = f"cell-{number}"
        if "role" not in cell["metadata"].get("kernelexec", ()):
            cell["source"] = in_code.value(cell["source"])
    record = {
        "version": FORMAT_VERSION,
        **environment,
        "mixed": mixed,
        "env": sorted(hidden),
        "inputs": [
            {"name": f.name, "size": f.size, "sha256": f.sha256, "embedded": f.data is not None}
            for f in inputs
        ],
    }
    kernelspec = {
        "name": KERNELS[language],
        "display_name": LANGUAGE_NAMES[language],
        "language": LANGUAGE_INFO[language]["name"],
    }
    metadata = {"kernelspec": kernelspec, "language_info": LANGUAGE_INFO[language], "kernelexec": record}
    notebook: dict[str, Any] = nbformat.from_dict(
        {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
    )
    return notebook


def _note(source: str, role: str | None = None) -> dict[str, Any]:
    return {
        "cell_type": "markdown",
        "source": source,
        "metadata": {"kernelexec": {"role": role}} if role else {},
    }


def _setup(source: str, role: str) -> dict[str, Any]:
    metadata = {"kernelexec": {"role": role}, "jupyter": {"source_hidden": True}}
    return {
        "cell_type": "code",
        "source": source,
        "metadata": metadata,
        "outputs": [],
        "execution_count": None,
    }


def _input_cells(files: list[Input], language: str) -> list[dict[str, Any]]:
    cells = []
    if embedded := [file for file in files if file.data is not None]:
        cells.append(_setup(setup_cells.write_inputs(embedded, language), "inputs"))
    # Indented and quoted, a name is code to Markdown whatever it holds.
    if named := [
        f"    {file.name!r}: {file.size:,} bytes, sha256 {file.sha256}" for file in files if file.data is None
    ]:
        cells.append(
            _note(
                "\n".join(["These input files are not embedded. Put them beside the notebook:\n", *named]),
                "named-inputs",
            )
        )
        cells[-1]["metadata"]["kernelexec"]["files"] = [file.name for file in files if file.data is None]
    return cells


def _code(result: Result, number: int, hidden: Mapping[str, str], *, mixed: bool) -> dict[str, Any]:
    source = result.code
    if mixed and result.language in MAGICS:
        source = MAGICS[result.language] + (source if source.strip() else "# empty")
    cell = {"cell_type": "code", "source": source, "metadata": {}}
    record_result(cell, result, number, hidden)
    if tags := _tags(result):
        cell["metadata"] = {**cell["metadata"], "tags": tags}  # type: ignore[dict-item]
    return cell


def record_result(cell: dict[str, Any], result: Result, number: int, hidden: Mapping[str, str]) -> None:
    """Give a code cell the outputs, timings and status of a run."""
    redactor = Redactor(hidden)
    outputs = [
        output | {"execution_count": number} if "execution_count" in output else output
        for output in result.outputs
    ]
    cell.update(execution_count=number, outputs=list(map(redactor.fields, outputs)))
    start = datetime.datetime.fromtimestamp(result.started_at, datetime.UTC)
    end = start + datetime.timedelta(milliseconds=result.duration_ms)
    cell["metadata"]["execution"] = {
        "iopub.execute_input": start.isoformat(),
        "shell.execute_reply": end.isoformat(),
    }
    record = {name: getattr(result, name) for name in ("language", "exit_code", "duration_ms")}
    record["status"] = result.status.value
    if result.tool_calls:
        record["tool_calls"] = [redactor.fields(asdict(call)) for call in result.tool_calls]
    cell["metadata"]["kernelexec"] = record


def _tags(result: Result) -> list[str]:
    """A cell that would hang a stock kernel, or end it, is skipped. One that raises there is let through."""
    if result.status == Status.TIMEOUT:
        return ["timed-out", "skip-execution"]
    ends_kernel = _ENDS_KERNEL.get(result.language)
    ran_to_exit = result.error is None or result.error.name == "ExitCode"
    exited = (
        ends_kernel
        and ends_kernel.search(result.code)
        and ran_to_exit
        and (result.state_lost or result.exit_code)
    )
    if result.status in (Status.CRASHED, Status.OUT_OF_MEMORY) or result.exit_code == 130 or exited:
        return ["failed", "skip-execution"]
    if result.status == Status.ERROR:
        return ["failed", "raises-exception"]
    return ["raises-exception"] if result.language == "python" and _RAISES_EXIT.search(result.code) else []


def _unless_secret(file: Input, redactor: Redactor) -> Input:
    return replace(file, data=None) if file.data and redactor.found_in(file.data) else file


def write_notebook(notebook: Mapping[str, Any], path: str | os.PathLike[str]) -> Path:
    """Replace the file in one step, so that a failure leaves what was there."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(6)}.ipynb")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(
            nbformat.v4.writes(nbformat.from_dict(notebook)) + "\n",
            encoding="utf-8",
            errors="backslashreplace",
        )
        draft.replace(target)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise NotebookError(f"Cannot write {path}: {error.strerror}.") from None
    return Path(path)
