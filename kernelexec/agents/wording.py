"""What a model is told, written from the settings that are enforced so that the two cannot differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..config import LANGUAGE_NAMES, size_text
from ..contract import Offer
from ..images.spec import load_spec, package_names

TOOL_NAME = "code_interpreter"
TIMEOUT_MARKER = "detection_timeout"
_FILES_NAMED = 50
_PLUMBING = ("r-base", "r-recommended", "r-repr", "r-irdisplay", "r-irkernel", "rpy2", "perl", "font")


def _packages(offer: Offer) -> str:
    hidden = set(package_names(load_spec("slim")))
    names = [
        name.removesuffix("-base")
        for name in offer.packages
        if name not in hidden and not name.startswith(_PLUMBING)
    ]
    python, r = (
        [name for name in names if not name.startswith("r-")],
        [name[2:] for name in names if name.startswith("r-")],
    )
    sentences = [f"Python has {', '.join(python) or 'only its standard library'}."]
    sentences += [f"R has {', '.join(r)}."] if r and "r" in offer.languages else []
    return " ".join([*sentences, "Bash has the usual text and archive tools, jq and sqlite3."])


def _network(offer: Offer) -> str:
    reach = ["public addresses"] * offer.settings.allow_internet + list(offer.settings.allow_hosts)
    if reach:
        return f"HTTP and HTTPS work, to these only: {', '.join(reach)}."
    return "There is no network access, so nothing can be downloaded or installed."


def describe(offer: Offer, files: Sequence[str], *, session: bool) -> str:
    settings = offer.settings
    languages = ", ".join(LANGUAGE_NAMES[language] for language in offer.languages)
    lines = [
        f"Runs code ({languages}) in a sandbox, and returns what it prints, its last value, any error, and its plots.",
        f"Each cell may run for {settings.budget(session=session):g} seconds. "
        "It is then stopped, and the result is detection_timeout.",
        "State is kept between calls: variables within each language, and files across all of them."
        if session
        else "No state is kept: each call starts afresh, with none of the variables or files of earlier calls.",
        _packages(offer),
        _network(offer),
        f"Memory is limited to {size_text(settings.memory)}, and files to {size_text(settings.disk)}. "
        "Standard input is empty.",
        f"Output past {settings.max_output_chars:,} characters is cut. "
        "Files written to the working directory go to the user.",
    ]
    if files:
        more = f" and {len(files) - _FILES_NAMED:,} more" if len(files) > _FILES_NAMED else ""
        lines.append(
            f"Input files in the working directory: {', '.join(map(repr, files[:_FILES_NAMED]))}{more}."
        )
    if settings.mounts:
        lines.append(f"Read-only folders: {', '.join(settings.mounts)}.")
    if offer.tools:
        lines.append(
            "The code can call the tools below; you see a result only if the code prints it. "
            "Python: `name(arg=1)`, or in async code `await name(arg=1)`, "
            "side by side with asyncio.gather. R: `name(arg = 1)`. Bash: `name '{\"arg\": 1}'` prints JSON."
        )
        lines += [f"- {tool}" for tool in offer.tools]
    return "\n".join(lines)


def safe_seconds(budget: float) -> str:
    return f"{budget * 2 / 3:.3g}" if budget < 150 else f"{budget * 2 // 3:.0f}"


def instructions(offer: Offer, *, session: bool) -> str:
    budget = offer.settings.budget(session=session)
    carry = (
        "keeping progress in variables or files"
        if session
        else "each complete in itself, printing what the next one needs"
    )
    return (
        f"Use the {TOOL_NAME} tool for arithmetic, statistics and work on data, instead of computing in your head. "
        f"A cell is stopped after {budget:g} seconds, "
        f"so split long work into cells of under {safe_seconds(budget)} seconds, "
        f"{carry}. If a result starts with detection_timeout, the cell did not finish: do not treat its output as "
        "complete, and do not send the same cell again."
    )


def parameters(offer: Offer, *, strict: bool = False) -> dict[str, Any]:
    """The JSON schema. In OpenAI's strict mode everything is required, and optional means nullable."""
    language = {
        "type": ["string", "null"] if strict else "string",
        "enum": [*offer.languages, *([None] if strict else [])],
        "description": f"The default is {offer.settings.language}.",
    }
    return {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The cell to run."}, "language": language},
        "required": ["code", "language"] if strict else ["code"],
        "additionalProperties": False,
    }
