"""The cells that let an exported notebook run in an empty folder, with no kernelexec installed."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelexec.common.languages import Language
from kernelexec.export.entries import InputFile

Cell = dict[str, Any]


def markdown_cell(source: str, **record: Any) -> Cell:
    """`record` is our own metadata. Its `role` marks a cell that the export added."""
    return {"cell_type": "markdown", "source": source, "metadata": {"kernelexec": record} if record else {}}


def _hidden_code_cell(source: str, role: str) -> Cell:
    metadata = {"kernelexec": {"role": role}, "jupyter": {"source_hidden": True}}
    return {"cell_type": "code", "source": source, "metadata": metadata, "outputs": [], "execution_count": None}


def _source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.py.txt").read_text().rstrip()


def magics() -> Cell:
    return _hidden_code_cell(_source("magics"), "magics")


def packages(pins: Sequence[str], r_pins: Sequence[str]) -> Cell:
    text = "These packages were added to the image:\n"
    if pins:
        text += f"\n    pip install {' '.join(pins)}"
    if r_pins:
        text += f"\n    conda install -c conda-forge {' '.join(f'r-{pin}' for pin in r_pins)}"
    return markdown_cell(text, role="packages")


def install(pins: Sequence[str], r_pins: Sequence[str]) -> Cell:
    return markdown_cell(packages(pins, r_pins)["source"], role="install", packages=pins, r_packages=r_pins)


def recorded_tools(calls: Sequence[Mapping[str, Any]]) -> Cell:
    """Python functions that answer as the host's tools did."""
    lines = [
        "# The host's tools, answering from the record.",
        "import json as _json",
        f"_calls = _json.loads({json.dumps(calls)!r})",
        "",
        _source("recorded_tools"),
    ]
    return _hidden_code_cell("\n".join(lines), "tools")


def remember_folder(language: Language) -> Cell:
    return _hidden_code_cell(language.notebook.remember_folder, "folder")


def reset() -> Cell:
    return markdown_cell("*The session was reset here.*", role="reset")


def inputs(files: Sequence[InputFile], language: Language) -> list[Cell]:
    """A cell that writes the embedded files, and one that names the others."""
    embedded = [file for file in files if file.data is not None]
    named = [file for file in files if file.data is None]
    cells = []
    if embedded:
        lines = ["# The input files."]
        for file in embedded:
            content = base64.b64encode(file.data or b"").decode()
            lines += language.notebook.write_file(file.name, content, file.executable)
        cells.append(_hidden_code_cell("\n".join(lines), "inputs"))
    if named:
        lines = ["These input files are not embedded. Put them beside the notebook:", ""]
        # Indented and quoted, a name is code to Markdown whatever it holds.
        lines += [f"    {file.name!r}: {file.size:,} bytes, sha256 {file.sha256}" for file in named]
        cells.append(markdown_cell("\n".join(lines), role="named-inputs", files=[file.name for file in named]))
    return cells
