"""The names of extra packages: their forms, and which of them an operator allows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

R_PREFIX = "r-"  # How conda-forge, and an operator's list, tell an R package from a Python one.
_R_REQUIREMENT = re.compile(r"(?:r-)?([a-z][a-z0-9.]*)\s*(?:(==|>=|<=|>|<|=)\s*(\d[\w.-]*))?", re.ASCII)


def requirements(lines: Iterable[str]) -> tuple[str, ...]:
    """pip's, in a canonical form. All but names with versions are refused, with ValueError."""
    return tuple(sorted(set(map(_requirement, lines))))


def _requirement(line: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement  # Slow, and seldom needed.

    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        requirement = None
    if not requirement or requirement.url or line.endswith((".whl", ".tar.gz", ".zip")):
        raise ValueError(
            f"{line!r} is not a package name with an optional version, such as 'polars>=1'. "
            "Options, URLs and local paths are refused"
        )
    requirement.name = requirement.name.lower()
    return str(requirement)


def r_requirements(lines: Iterable[str]) -> tuple[str, ...]:
    """As conda-forge spells them, less its prefix. Nothing that passes can name a channel."""
    return tuple(sorted(set(map(_r_requirement, lines))))


def _r_requirement(line: str) -> str:
    found = _R_REQUIREMENT.fullmatch(line.lower())
    if not found:
        raise ValueError(
            f"{line!r} is not an R package's name with an optional version, such as 'zoo>=1.8'. "
            "Channels, URLs and local paths are refused"
        )
    name, relation, version = found.groups()
    return f"{name}{relation}{version.replace('-', '_')}" if relation else name


def canonical_name(requirement: str) -> str:
    from packaging.utils import canonicalize_name  # Slow, and seldom needed.

    # Not `package_name`, which reads conda's `channel::name`, and would take a name out of a pip marker.
    return canonicalize_name(re.split(r"[^\w.-]", requirement)[0])


def first_refused(packages: Iterable[str], r_packages: Iterable[str], allowed: Collection[str]) -> str | None:
    """The first requirement that is not among the `allowed` names, if there is one."""
    if "*" in allowed:
        return None
    names = set(map(canonical_name, allowed))
    wanted = [*sorted(packages), *(R_PREFIX + requirement for requirement in sorted(r_packages))]
    return next((requirement for requirement in wanted if canonical_name(requirement) not in names), None)
