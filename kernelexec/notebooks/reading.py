"""Reads a notebook, and works out what each of its cells is."""

from __future__ import annotations

import hashlib
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from kernelexec.common.languages import LANGUAGES, find_language
from kernelexec.common.names import check_name
from kernelexec.common.reading import read_text
from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import NotebookError
from kernelexec.export.notebook import FORMAT_VERSION

MAX_NOTEBOOK_CHARS = 512 * MIB
_FIRST_MINOR_WITH_IDS = 5


@dataclass(frozen=True)
class Step:
    number: int  # Among all the notebook's cells, from 1.
    cell: Any
    language: str
    code: str
    role: str | None  # Set in the cells that an export adds.


def own_metadata(notebook_or_cell: Any) -> dict[str, Any]:
    found = notebook_or_cell.metadata.get("kernelexec")
    return found if isinstance(found, dict) else {}


def read_notebook(path: Path) -> Any:
    text = read_text(path, MAX_NOTEBOOK_CHARS + 1)
    if len(text) > MAX_NOTEBOOK_CHARS:
        raise NotebookError(f"{path} is over {size_text(MAX_NOTEBOOK_CHARS)}. Clear its outputs first.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NotebookError(f"{path} is not a notebook: it is not valid JSON ({error}).") from None
    if not isinstance(content, dict) or not isinstance(content.get("nbformat"), int):
        raise NotebookError(f"{path} is JSON, but not a notebook: it has no nbformat version.")
    try:
        notebook = _validated(text)
    except Exception as error:  # nbformat raises whatever it trips over.
        raise NotebookError(f"{path} is not a valid notebook: {_reason(error)}") from None
    version = own_metadata(notebook).get("version", 1)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise NotebookError(f"{path} was written by a newer kernelexec (format {version}). Upgrade to read it.")
    return notebook


def _validated(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Of missing cell ids, which are added.
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        if any("id" in cell for cell in notebook.cells):  # Some editors save ids under an older version.
            notebook.nbformat_minor = max(notebook.nbformat_minor, _FIRST_MINOR_WITH_IDS)
        _, notebook = nbformat.validator.normalize(notebook, relax_add_props=True)
        nbformat.validate(notebook, relax_add_props=True)
    return notebook


def _reason(error: Exception) -> str:
    place = "".join(f"[{part!r}]" for part in getattr(error, "absolute_path", ()))
    fits_no_type = getattr(error, "validator", "") == "oneOf"
    reason = "its type is not known" if fits_no_type else getattr(error, "message", error)
    return f"{reason!s:.300} {place}".strip()


def notebook_language(notebook: Any) -> str | None:
    kernelspec = notebook.metadata.get("kernelspec", {})
    language_info = notebook.metadata.get("language_info", {})
    named = kernelspec.get("language") or language_info.get("name") or kernelspec.get("name")
    if not named:
        return None
    language = find_language(str(named).lower().removeprefix("kernelexec-"))
    if language is None:
        *others, last = (known.title for known in LANGUAGES.values())
        raise NotebookError(
            f"The notebook's language is {named!r}. Only {', '.join(others)} and {last} run; --language overrides it."
        )
    return language.name


def steps(notebook: Any, language: str) -> list[Step]:
    found = []
    is_mixed = own_metadata(notebook).get("mixed")
    for number, cell in enumerate(notebook.cells, 1):
        role = own_metadata(cell).get("role")
        code = cell.source.replace("\r\n", "\n")
        cell_language = language
        if is_mixed and own_metadata(cell).get("language") != "python":  # Where `%%bash` would be IPython's own.
            cell_language, code = _without_magic(code, language)
        is_code = cell.cell_type == "code" and code.strip() and role != "magics"
        is_skipped = "skip-execution" in cell.metadata.get("tags", ())
        if role in ("reset", "named-inputs", "install") or (is_code and not is_skipped):
            found.append(Step(number, cell, cell_language, code, role))
    return found


def _without_magic(code: str, default_language: str) -> tuple[str, str]:
    for language in LANGUAGES.values():
        magic = language.notebook.magic
        if magic and code.startswith(magic):
            return language.name, code.removeprefix(magic)
        if magic and code.startswith(f"{magic.strip()} "):
            flags, _, body = code.removeprefix(magic.strip()).partition("\n")
            if flags.strip():
                raise NotebookError(f"This notebook's {magic.strip()} takes no flags, such as {flags.strip()!r:.100}.")
            return language.name, body
    return default_language, code


def _recorded_inputs(notebook: Any) -> list[tuple[str, str, bool]]:
    """Each one's name, its hash, and whether it is embedded."""
    try:
        inputs = own_metadata(notebook).get("inputs", ())
        return [(check_name(entry["name"]), entry["sha256"], entry["embedded"]) for entry in inputs]
    except (TypeError, KeyError):
        raise NotebookError(
            "The notebook's record of its input files (metadata.kernelexec.inputs) is broken."
        ) from None


def named_inputs(notebook: Any, folder: Path, given: set[str]) -> dict[str, Path]:
    """The inputs that were too large to embed. Only a file with the recorded hash is taken from `folder`."""
    digests = {name: digest for name, digest, is_embedded in _recorded_inputs(notebook) if not is_embedded}
    return {name: _checked_input(folder, name, digest) for name, digest in digests.items() if name not in given}


def check_inputs_overwrite_nothing(notebook: Any, workdir: Path, given: set[str]) -> None:
    """A file in `given` takes the place of an input that is not embedded."""
    inputs = [entry for entry in _recorded_inputs(notebook) if entry[2] or entry[0] not in given]
    recorded = {(name, str(digest)) for name, digest, _ in inputs}
    for name, _, _ in inputs:
        path = workdir / name
        if path.is_file() and (name, _digest_of(path)) not in recorded:
            raise NotebookError(
                f"{path} is not the input file that the notebook holds, and would be overwritten by it. "
                "Move it away, or replay without --workdir."
            )


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked_input(folder: Path, name: str, digest: str) -> Path:
    path = folder / name
    if not path.is_file():
        raise NotebookError(f"The notebook needs the file {name!r}. Put it beside the notebook, or use --file.")
    if _digest_of(path) != digest:
        raise NotebookError(f"{path} is not the file that the notebook was made with. To use it anyway, use --file.")
    return path
