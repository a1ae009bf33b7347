"""Reads a notebook, and works out what each of its cells is."""

from __future__ import annotations

import hashlib
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from ..config import LANGUAGES, language_of, read_text
from ..errors import NotebookError
from ..export.notebook import FORMAT_VERSION, MAGICS
from ..names import check_name

MAX_NOTEBOOK_CHARS = 512 * 2**20


@dataclass(frozen=True)
class Step:
    number: int  # Among all the notebook's cells, from 1.
    cell: Any
    language: str
    code: str
    role: str | None  # Set in the cells that an export adds.


def read_notebook(path: Path) -> Any:
    if len(text := read_text(path, MAX_NOTEBOOK_CHARS + 1)) > MAX_NOTEBOOK_CHARS:
        raise NotebookError(f"{path} is over 512 MiB. Clear its outputs first.")
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or not isinstance(content.get("nbformat"), int):
            raise NotebookError(f"{path} is JSON, but not a notebook: it has no nbformat version.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of missing cell ids, which are added.
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
            if notebook.nbformat_minor < 5 and any("id" in cell for cell in notebook.cells):
                notebook.nbformat_minor = 5  # As some editors save it.
            _, notebook = nbformat.validator.normalize(notebook, relax_add_props=True)
            nbformat.validate(notebook, relax_add_props=True)
    except NotebookError:
        raise
    except json.JSONDecodeError as error:
        raise NotebookError(f"{path} is not a notebook: it is not valid JSON ({error}).") from None
    except Exception as error:  # nbformat raises whatever it trips over.
        where = "".join(f"[{part!r}]" for part in getattr(error, "absolute_path", ()))
        reason = (
            "its type is not known"
            if getattr(error, "validator", "") == "oneOf"
            else getattr(error, "message", error)
        )
        raise NotebookError(f"{path} is not a valid notebook: {str(reason)[:300]} {where}".strip()) from None
    if not isinstance(version := record(notebook).get("version", 1), int) or version > FORMAT_VERSION:
        raise NotebookError(
            f"{path} was written by a newer kernelexec (format {version}). Upgrade to read it."
        )
    return notebook


def record(node: Any) -> dict[str, Any]:
    """Our own metadata of a notebook or cell."""
    found = node.metadata.get("kernelexec")
    return found if isinstance(found, dict) else {}


def notebook_language(notebook: Any) -> str | None:
    spec, info = notebook.metadata.get("kernelspec", {}), notebook.metadata.get("language_info", {})
    named = spec.get("language") or info.get("name") or spec.get("name")
    language = language_of(str(named).lower().removeprefix("kernelexec-")) if named else None
    if language not in (*LANGUAGES, None):
        raise NotebookError(
            f"The notebook's language is {named!r}. Only Python, R and Bash run; --language overrides it."
        )
    return language


def steps(notebook: Any, language: str) -> list[Step]:
    found = []
    for number, cell in enumerate(notebook.cells, 1):
        role, own, code = record(cell).get("role"), language, cell.source.replace("\r\n", "\n")
        if record(notebook).get("mixed") and record(cell).get("language") != "python":
            own = next((name for name, magic in MAGICS.items() if code.startswith(magic)), language)
            code = code.removeprefix(MAGICS.get(own, ""))
        runs = (
            cell.cell_type == "code"
            and code.strip()
            and "skip-execution" not in cell.metadata.get("tags", ())
        )
        if role in ("reset", "named-inputs") or (runs and role != "magics"):
            found.append(Step(number, cell, own, code, role))
    return found


def named_inputs(notebook: Any, folder: Path, given: set[str]) -> dict[str, Path]:
    """The inputs that were too large to embed. Only a file with the recorded hash is taken from `folder`."""
    files = {}
    try:
        wanted = [
            (check_name(e["name"]), e["sha256"])
            for e in record(notebook).get("inputs", ())
            if not e["embedded"]
        ]
    except (TypeError, KeyError):
        raise NotebookError(
            "The notebook's record of its input files (metadata.kernelexec.inputs) is broken."
        ) from None
    for name, digest in dict(wanted).items():
        if name not in given:
            if not (path := folder / name).is_file():
                raise NotebookError(
                    f"The notebook needs the file {name!r}. Put it beside the notebook, or use --file."
                )
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise NotebookError(
                        f"{path} is not the file that the notebook was made with. To use it anyway, use --file."
                    )
            files[name] = path
    return files
