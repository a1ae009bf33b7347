"""All that the host knows about each language. Its kernel is the folder of the same name in guest/kernels."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Preload:
    """Libraries that a template loads ahead, for the cells that mention one of `mentions`."""

    mentions: re.Pattern[str]
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class NotebookForm:
    """How the language is written in an exported notebook, which stock Jupyter runs."""

    kernelspec: str
    language_info: Mapping[str, str]
    magic: str  # Starts its cells in a notebook of several languages. export/magics.py.txt defines it.
    remember_folder: str  # Code that notes the starting folder, for files that are uploaded later.
    write_file: Callable[[str, str, bool], list[str]]  # Code, given a name, base64, and whether it is a program.
    ends_kernel: re.Pattern[str] | None = None  # Calls that a stock kernel does not survive.
    raises_on_exit: re.Pattern[str] | None = None  # Calls that a stock kernel reports as an error.


@dataclass(frozen=True)
class Language:
    name: str
    title: str
    aliases: tuple[str, ...]
    suffixes: tuple[str, ...]  # Of its files. A cell's file gets the first.
    conda_package: str  # An image offers the language if it has this.
    program: str  # Runs a file.
    prints_42: str  # The cell that `doctor` tries.
    tool_usage: str  # Tells a model how to call the host's tools.
    notebook: NotebookForm
    preloads: tuple[Preload, ...] = ()  # The largest first.
    warms_up_slowly: bool = False  # Its first value takes long to show, even with no library in use.


def _python_write_file(name: str, content: str, executable: bool) -> list[str]:
    path = f"_pathlib.Path(_os.environ.get('NOTEBOOK_FOLDER', '.'), {name!r})"
    return [
        "import base64 as _base64, os as _os, pathlib as _pathlib",
        f"{path}.parent.mkdir(parents=True, exist_ok=True)",
        f"{path}.write_bytes(_base64.b64decode({content!r}));",
        *([f"{path}.chmod(0o755)"] if executable else []),
    ]


def _r_write_file(name: str, content: str, executable: bool) -> list[str]:
    path = f'file.path(Sys.getenv("NOTEBOOK_FOLDER", "."), {json.dumps(name)})'
    return [
        f"dir.create(dirname({path}), FALSE, TRUE)",
        f'writeBin(jsonlite::base64_dec("{content}"), {path})',
        *([f'invisible(Sys.chmod({path}, "755"))'] if executable else []),
    ]


def _bash_write_file(name: str, content: str, executable: bool) -> list[str]:
    line_length = 3000  # bash_kernel types a cell into a terminal, whose lines end at 4,096 bytes.
    escaped = re.sub(rb"[^\w./-]", lambda byte: b"\\%03o" % ord(byte[0]), name.encode()).decode()
    path = f"\"${{NOTEBOOK_FOLDER-.}}\"/$'{escaped}'"
    return [
        f"mkdir -p \"$(dirname {path})\"; base64 -d > {path} <<'-'",
        *(content[start : start + line_length] for start in range(0, len(content), line_length)),
        "-",
        *([f"chmod +x {path}"] if executable else []),
    ]


_DATA_LIBRARIES = ("numpy", "numpy.random", "pandas", "matplotlib", "matplotlib.pyplot")
_SCIENCE_LIBRARIES = (
    "scipy.optimize", "scipy.stats", "seaborn", "statsmodels.api", "statsmodels.formula.api", "sklearn.cluster",
    "sklearn.datasets", "sklearn.ensemble", "sklearn.linear_model", "sklearn.metrics", "sklearn.pipeline",
)  # fmt: skip

_TIDYVERSE = ("ggplot2", "dplyr", "tidyr", "readr", "purrr", "tibble", "stringr", "forcats", "lubridate", "tidyverse")

PYTHON = Language(
    name="python",
    title="Python",
    aliases=("py", "python3"),
    suffixes=(".py",),
    conda_package="ipykernel",
    program="python",
    prints_42="print(6 * 7)",
    tool_usage="`name(arg=1)`, or in async code `await name(arg=1)`, side by side with asyncio.gather.",
    notebook=NotebookForm(
        kernelspec="python3",
        language_info={"name": "python", "mimetype": "text/x-python", "file_extension": ".py"},
        magic="",
        remember_folder='import os as _os; _os.environ["NOTEBOOK_FOLDER"] = _os.getcwd()',
        write_file=_python_write_file,
        ends_kernel=re.compile(r"\b_exit\("),
        raises_on_exit=re.compile(r"\bexit\(|\bSystemExit\b|\bunittest\.main\("),
    ),
    preloads=(
        Preload(re.compile(r"\b(scipy|sklearn|seaborn|statsmodels)\b"), _DATA_LIBRARIES + _SCIENCE_LIBRARIES),
        Preload(re.compile(r"\b(numpy|pandas|matplotlib)\b"), _DATA_LIBRARIES),
    ),
)
R = Language(
    name="r",
    title="R",
    aliases=("ir",),
    suffixes=(".R",),
    conda_package="rpy2",
    program="Rscript",
    prints_42="writeLines(format(6 * 7))",
    tool_usage="`name(arg = 1)`.",
    notebook=NotebookForm(
        kernelspec="ir",
        language_info={"name": "R", "mimetype": "text/x-r-source", "file_extension": ".r"},
        magic="%%R\n",
        remember_folder="Sys.setenv(NOTEBOOK_FOLDER = getwd())",
        write_file=_r_write_file,
        ends_kernel=re.compile(r"\bq(uit)?\("),
    ),
    preloads=(Preload(re.compile(rf"\b({'|'.join(_TIDYVERSE)})\b"), _TIDYVERSE),),
    warms_up_slowly=True,
)
BASH = Language(
    name="bash",
    title="Bash",
    aliases=("sh", "shell"),
    suffixes=(".sh", ".bash"),
    conda_package="bash_kernel",
    program="bash",
    prints_42="echo $((6 * 7))",
    tool_usage="`name '{\"arg\": 1}'` prints JSON.",
    notebook=NotebookForm(
        kernelspec="bash",
        language_info={"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh", "codemirror_mode": "shell"},
        magic="%%bash\n",
        remember_folder="NOTEBOOK_FOLDER=$PWD",
        write_file=_bash_write_file,
    ),
)
LANGUAGES = {language.name: language for language in (PYTHON, R, BASH)}


def find_language(name: object) -> Language | None:
    """By its name or an alias, in any letter case."""
    wanted = name.strip().lower() if isinstance(name, str) else None
    return next((known for known in LANGUAGES.values() if wanted in (known.name, *known.aliases)), None)


def language_of_file(suffix: str) -> Language | None:
    return next((known for known in LANGUAGES.values() if suffix.lower() in map(str.lower, known.suffixes)), None)
