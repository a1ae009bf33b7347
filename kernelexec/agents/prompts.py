"""What a model is told, written from the settings that are enforced so that the two cannot differ."""

from __future__ import annotations

from collections.abc import Sequence

from kernelexec.backends.protocol import Offer
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import size_text
from kernelexec.common.text import listed
from kernelexec.images.spec import load_spec, package_names

TOOL_NAME = "code_interpreter"
TIMEOUT_MARKER = "detection_timeout"
_FILES_NAMED = 50
_SAFE_SHARE = 2 / 3  # Of the budget, which a model is told to aim for.
# How the names of the image's packages start when they are of no interest to a model.
_PLUMBING = ("r-base", "r-recommended", "r-repr", "r-irdisplay", "r-irkernel", "rpy2", "font")
# The programs that are worth naming, by their packages.
_PROGRAMS = {
    "git": "git", "ripgrep": "rg", "less": "less", "wget": "wget", "perl": "perl", "pandoc": "pandoc", "7zip": "7z",
    "poppler": "pdftotext", "ffmpeg": "ffmpeg", "graphviz": "dot", "nodejs": "node", "gcc": "gcc", "gxx": "g++",
    "gfortran": "gfortran",
}  # fmt: skip
_PYTHON_NAMES = {
    "matplotlib-base": "matplotlib",
    "python-duckdb": "duckdb",
    "python-graphviz": "graphviz",
    "py-opencv": "cv2",
}


def _packages(offer: Offer) -> str:
    in_every_image = set(package_names(load_spec("slim")))
    names = [name for name in offer.packages if name not in in_every_image and not name.startswith(_PLUMBING)]
    programs = ["jq", "sqlite3", *(_PROGRAMS[name] for name in names if name in _PROGRAMS)]
    python = [_PYTHON_NAMES.get(name, name) for name in names if not name.startswith("r-") and name not in _PROGRAMS]
    r = [name.removeprefix("r-") for name in names if name.startswith("r-")]
    sentences = [f"Python has {', '.join(python) or 'only its standard library'}."]
    if r and "r" in offer.languages:
        sentences.append(f"R has {', '.join(r)}.")
    sentences.append(f"Bash has the usual text and archive tools, and {', '.join(programs)}.")
    allowed = offer.settings.allow_packages
    if allowed:
        sentences.append(f"The `packages` argument adds {'others' if '*' in allowed else ', '.join(allowed)}.")
    return " ".join(sentences)


def _network(offer: Offer) -> str:
    reachable = ["public addresses"] if offer.settings.allow_internet else []
    reachable += offer.settings.allow_hosts
    if reachable:
        return f"HTTP and HTTPS work, to these only: {', '.join(reachable)}."
    return "There is no network access, so the code can download or install nothing."


def _state(offer: Offer, *, session: bool) -> str:
    if session:
        return "State is kept between calls: variables within each language, and files across all of them."
    if offer.settings.workdir:
        return "Variables are not kept between calls. Files in the working directory are."
    return "No state is kept: each call starts afresh, with none of the variables or files of earlier calls."


def _tools(offer: Offer) -> list[str]:
    usages = [f"{LANGUAGES[name].title}: {LANGUAGES[name].tool_usage}" for name in offer.languages]
    heading = "The code can call the tools below; you see a result only if the code prints it."
    return [" ".join([heading, *usages]), *(f"- {tool}" for tool in offer.tools)]


def describe(offer: Offer, files: Sequence[str], *, session: bool) -> str:
    settings = offer.settings
    languages = ", ".join(LANGUAGES[name].title for name in offer.languages)
    lines = [
        f"Runs code ({languages}) in a sandbox, and returns what it prints, its last value, any error, and its plots.",
        f"Each cell may run for {settings.budget(session=session):g} seconds. "
        f"It is then stopped, and the result is {TIMEOUT_MARKER}.",
        _state(offer, session=session),
        _packages(offer),
        _network(offer),
        f"Memory is limited to {size_text(settings.memory)}, and files to {size_text(settings.disk)}. "
        "Standard input is empty.",
        f"Output past {settings.max_output_chars:,} characters is cut. "
        "Files written to the working directory go to the user.",
    ]
    if settings.workdir:
        lines.append("The working directory is the user's own folder. What is changed or deleted there stays so.")
    if files:
        lines.append(f"Input files in the working directory: {listed(list(map(repr, files)), _FILES_NAMED)}.")
    if settings.mounts:
        lines.append(f"Read-only folders: {', '.join(settings.mounts)}.")
    if offer.tools:
        lines += _tools(offer)
    return "\n".join(lines)


def safe_seconds(budget: float) -> str:
    seconds = budget * _SAFE_SHARE
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}"


def instructions(offer: Offer, *, session: bool) -> str:
    budget = offer.settings.budget(session=session)
    if session:
        carrying_on = "keeping progress in variables or files"
    else:
        carrying_on = "each complete in itself, printing what the next one needs"
    return (
        f"Use the {TOOL_NAME} tool for arithmetic, statistics and work on data, instead of computing in your head. "
        f"A cell is stopped after {budget:g} seconds, "
        f"so split long work into cells of under {safe_seconds(budget)} seconds, {carrying_on}. "
        f"If a result starts with {TIMEOUT_MARKER}, the cell did not finish: do not treat its output as "
        "complete, and do not send the same cell again."
    )
