"""Keeps the values of `env=` out of a notebook."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from typing import Any

# Shorter values, such as "1" or "on", turn up by chance. Code and files are held to a higher bar,
# as they must still work afterwards.
SHORTEST_IN_OUTPUT, SHORTEST_IN_CODE = 4, 12
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def spellings(value: str) -> set[str]:
    """The value as it is printed, shown as a value, or put in a table."""
    quoted = {value, repr(value)[1:-1], json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    quoted.add(value.replace("\t", "\\t").replace("\r", "\\r").replace("\n", "\\n"))  # As pandas does.
    return quoted | {html.escape(text, quote) for text in quoted for quote in (False, True)}


class Redactor:
    def __init__(self, variables: Mapping[str, str], shortest: int = SHORTEST_IN_OUTPUT) -> None:
        pairs = (
            (text, name) for name, value in variables.items() if len(value) >= shortest for text in spellings(value)
        )
        self._pairs = sorted(pairs, key=lambda pair: -len(pair[0]))

    def found_in(self, data: bytes) -> set[str]:
        return {name for text, name in self._pairs if text.encode() in data}

    def value(self, value: Any) -> Any:
        """Any JSON value, with each variable's value replaced by its name."""
        if isinstance(value, str):
            for text, name in self._pairs:
                value = value.replace(text, f"[env:{name}]")
        elif self._pairs and isinstance(value, list):
            return list(map(self.value, value))
        elif self._pairs and isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return value

    def fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """An output or a tool call. Its own keys, names and pictures stay, or it would no longer be one."""
        kept = {
            key: item if key in ("output_type", "name", "data") else self.value(item) for key, item in record.items()
        }
        if "data" in kept:
            kept["data"] = {
                kind: form if kind in _PICTURES else self.value(form) for kind, form in kept["data"].items()
            }
        return kept
