"""Which template suits a cell. This is only ever a matter of speed: each gives the same results.

A fork costs more the more is loaded, so a cell that names no large library gets a light template.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelexec.common.languages import LANGUAGES
from kernelexec.sandbox.protocol import Template

_CHARACTERS_SEARCHED = 100_000


def bare(language: str) -> Template:
    """The one that starts soonest."""
    return Template(language, is_warmed_up=False)


def light(language: str) -> Template:
    return Template(language)


def gains_by_preloading(template: Template) -> bool:
    """Enough to be worth a spare of its own, where there is no template to fork."""
    return bool(template.libraries) or LANGUAGES[template.language].warms_up_slowly


def for_cell(language: str, code: str) -> Template:
    for preload in LANGUAGES[language].preloads:
        if preload.mentions.search(code, 0, _CHARACTERS_SEARCHED):
            return Template(language, preload.libraries)
    return light(language)


def for_session(language: str, libraries: Sequence[str] = ()) -> Template:
    """Most sessions come to use a data library, and have many cells to make up for a heavier fork.

    `libraries` are those that the session is known to use.
    """
    preloads = LANGUAGES[language].preloads
    wanted = for_cell(language, " ".join(libraries))
    return Template(language, preloads[-1].libraries) if preloads and not wanted.libraries else wanted
