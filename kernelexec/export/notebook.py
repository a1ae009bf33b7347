"""Builds and writes the notebook. docs/notebooks.md describes its metadata."""

from __future__ import annotations

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from kernelexec.common import headroom
from kernelexec.common.json_cost import cost_of
from kernelexec.common.languages import LANGUAGES, PYTHON
from kernelexec.errors import NotebookError
from kernelexec.export import setup_cells
from kernelexec.export.code_cells import code_cell
from kernelexec.export.entries import CellRecord, Entry, InputFile, Note
from kernelexec.export.redaction import SHORTEST_IN_CODE, Redactor
from kernelexec.export.setup_cells import Cell

FORMAT_VERSION = 1
_KINDS = ("packages", "r_packages")


def _pins_of(environment: Mapping[str, Any]) -> set[tuple[str, str]]:
    return {(kind, pin) for kind in _KINDS for pin in environment.get(kind, ())}


_BUILDING = "build the notebook"
_COPIES_OF_AN_INPUT = 3  # Its base64, as lines and then as the cell's source.


def build_notebook(entries: Sequence[Entry]) -> dict[str, Any]:
    builder = _Builder(entries)
    cells = [*builder.opening_cells(), *builder.body_cells()]
    for number, cell in enumerate(cells, 1):
        cell["id"] = f"cell-{number}"
    content = {"nbformat": 4, "nbformat_minor": 5, "metadata": builder.metadata(), "cells": cells}
    notebook: dict[str, Any] = nbformat.from_dict(content)
    return notebook


class _Builder:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._records = [entry for entry in entries if isinstance(entry, CellRecord)]
        self._secrets = {name: value for record in self._records for name, value in record.secrets.items()}
        self._code_redactor = Redactor(self._secrets, SHORTEST_IN_CODE)
        self._output_redactor = Redactor(self._secrets)
        self._entries = [self._without_secret_data(entry) for entry in entries]
        self._environment = self._records[0].environment if self._records else {}
        self._installed = _pins_of(self._environment)
        used = {record.language for record in self._records}
        self._is_mixed = len(used) > 1
        self._language = LANGUAGES[used.pop()] if len(used) == 1 else PYTHON

    def _without_secret_data(self, entry: Entry) -> Entry:
        if isinstance(entry, InputFile) and entry.data and self._code_redactor.found_in(entry.data):
            return replace(entry, data=None)
        return entry

    def opening_cells(self) -> Iterator[Cell]:
        if self._is_mixed:
            yield setup_cells.magics()
        pins = [self._environment.get(name, ()) for name in _KINDS]
        if any(pins):
            yield setup_cells.packages(*pins)
        calls = [self._output_redactor.fields(call) for record in self._records for call in record.tool_calls]
        if calls and self._language is PYTHON:
            yield setup_cells.recorded_tools(calls)
        from_first_cell = itertools.dropwhile(lambda entry: not isinstance(entry, CellRecord), self._entries)
        if any(isinstance(entry, InputFile) for entry in from_first_cell):  # A cell may have changed folder.
            yield setup_cells.remember_folder(self._language)

    def body_cells(self) -> Iterator[Cell]:
        numbers = itertools.count(1)
        for kind, neighbours in itertools.groupby(self._entries, key=type):
            group: list[Any] = list(neighbours)
            if kind is InputFile:
                yield from self._input_cells(group)
            elif kind is CellRecord:
                for record in group:
                    yield from self._install_cells(record)
                    yield self._code_cell(record, next(numbers))
            elif kind is Note:
                yield from (setup_cells.markdown_cell(self._code_redactor.value(note.markdown)) for note in group)
            else:
                yield from (setup_cells.reset() for _ in group)

    def _input_cells(self, files: list[InputFile]) -> list[Cell]:
        embedded_bytes = sum(len(file.data or b"") for file in files)
        with headroom.needing(_COPIES_OF_AN_INPUT * embedded_bytes, _BUILDING):
            return setup_cells.inputs(files, self._language)

    def _install_cells(self, record: CellRecord) -> Iterator[Cell]:
        """For the packages that the session has gained since the cell before."""
        added = [
            [pin for pin in record.environment.get(kind, ()) if (kind, pin) not in self._installed] for kind in _KINDS
        ]
        self._installed |= _pins_of(record.environment)
        if any(added):
            yield setup_cells.install(*added)

    def _code_cell(self, record: CellRecord, number: int) -> Cell:
        copied_bytes = cost_of(record.outputs) if self._secrets else 0  # The notebook shares the others' text.
        with headroom.needing(copied_bytes, _BUILDING):
            cell = code_cell(record, number, self._output_redactor, mixed=self._is_mixed)
        cell["source"] = self._code_redactor.value(cell["source"])
        return cell

    def metadata(self) -> dict[str, Any]:
        form = self._language.notebook
        inputs = [
            {"name": file.name, "size": file.size, "sha256": file.sha256, "embedded": file.data is not None}
            for file in self._entries
            if isinstance(file, InputFile)
        ]
        return {
            "kernelspec": {
                "name": form.kernelspec,
                "display_name": self._language.title,
                "language": form.language_info["name"],
            },
            "language_info": dict(form.language_info),
            "kernelexec": {
                "version": FORMAT_VERSION,
                **self._environment,
                "image_record": self._records[-1].image_record if self._records else None,
                "mixed": self._is_mixed,
                "env": sorted(self._secrets),
                "inputs": inputs,
            },
        }


def write_notebook(notebook: Mapping[str, Any], path: str | os.PathLike[str]) -> Path:
    """Replace the file in one step, so that a failure leaves what was there."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(6)}.ipynb")
    text = nbformat.v4.writes(nbformat.from_dict(notebook)) + "\n"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(target)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise NotebookError(f"Cannot write {path}: {error.strerror}.") from None
    return Path(path)
