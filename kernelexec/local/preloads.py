"""Which template suits a cell. This is only ever a matter of speed: each gives the same results.

A fork costs more the more is loaded, so a cell that names no large library gets a light template.
"""

from __future__ import annotations

import re

from ..sandbox.runtime import Template

_DATA = ("numpy", "numpy.random", "pandas", "matplotlib", "matplotlib.pyplot")
_SCIENCE = (
    "scipy.optimize", "scipy.stats", "seaborn", "statsmodels.api", "statsmodels.formula.api", "sklearn.cluster",
    "sklearn.datasets", "sklearn.ensemble", "sklearn.linear_model", "sklearn.metrics", "sklearn.pipeline",
)  # fmt: skip
_BY_MENTION = {
    "python": (
        (re.compile(r"\b(scipy|sklearn|seaborn|statsmodels)\b"), _DATA + _SCIENCE),
        (re.compile(r"\b(numpy|pandas|matplotlib)\b"), _DATA),
    ),
    "r": ((re.compile(r"\b(ggplot2|dplyr|tidyr|readr)\b"), ("ggplot2", "dplyr", "tidyr", "readr")),),
}


def light(language: str) -> Template:
    return Template(language, ("-",))


def template_for(language: str, code: str) -> Template:
    mentioned = (
        libraries for sign, libraries in _BY_MENTION.get(language, ()) if sign.search(code, 0, 100_000)
    )
    return Template(language, next(mentioned, light(language).libraries))
