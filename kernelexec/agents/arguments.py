"""The arguments of the code tool: their schema, and the reading of what a model sends."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelexec.backends.protocol import Offer
from kernelexec.common.languages import find_language
from kernelexec.common.text import check_code
from kernelexec.config.packages import R_PREFIX, first_refused, r_requirements, requirements


@dataclass(frozen=True)
class Arguments:
    code: str
    language: str
    packages: tuple[str, ...] = ()
    r_packages: tuple[str, ...] = ()


def schema(offer: Offer, *, strict: bool = False) -> dict[str, Any]:
    """In OpenAI's strict mode everything is required, and optional means nullable."""
    language = {
        "type": ["string", "null"] if strict else "string",
        "enum": [*offer.languages, None] if strict else list(offer.languages),
        "description": f"The default is {offer.settings.language}.",
    }
    properties = {"code": {"type": "string", "description": "The cell to run."}, "language": language}
    if offer.settings.allow_packages:
        properties["packages"] = {
            "type": ["array", "null"] if strict else "array",
            "items": {"type": "string"},
            "description": "Packages to install first: R's for an R cell, and otherwise pip's. r-NAME is always R's.",
        }
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if strict else ["code"],
        "additionalProperties": False,
    }


def usage(offer: Offer) -> str:
    return f'Send {{"code": "..."}}, with an optional "language": {", ".join(offer.languages)}.'


def read_arguments(sent: object, offer: Offer) -> Arguments:
    """`sent` is a mapping, or its JSON. Raises ValueError with a sentence for the model."""
    if isinstance(sent, str):
        try:
            sent = json.loads(sent, strict=False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The arguments are not valid JSON ({error}).") from None
    if not isinstance(sent, Mapping) or not isinstance(sent.get("code"), str):
        raise ValueError('The arguments have no "code" string.')
    unknown = sorted(map(str, sent.keys() - schema(offer)["properties"].keys()))
    if unknown:
        raise ValueError(f"There is no argument {unknown[0]!r:.100}, and the settings cannot be changed.")
    named = sent.get("language") or offer.settings.language
    language = find_language(named)
    if language is None or language.name not in offer.languages:
        raise ValueError(f"The language {named!r:.100} is not offered.")
    packages, r_packages = _read_packages(sent.get("packages") or [], language.name, offer)
    return Arguments(check_code(sent["code"]), language.name, packages, r_packages)


def _read_packages(sent: object, language: str, offer: Offer) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those for Python, and those for R."""
    if not isinstance(sent, list) or not all(isinstance(entry, str) for entry in sent):
        raise ValueError('"packages" must be a list of names.')
    for_r = [entry for entry in sent if language == "r" or entry.lower().startswith(R_PREFIX)]
    try:
        packages = requirements(set(sent) - set(for_r))
        r_packages = r_requirements(for_r)
    except ValueError as error:
        raise ValueError(f"{error!s:.500}.") from None
    refused = first_refused(packages, r_packages, offer.settings.allow_packages)
    if refused:
        raise ValueError(f"{refused!r:.100} is not allowed. These are: {', '.join(offer.settings.allow_packages)}.")
    return packages, r_packages
