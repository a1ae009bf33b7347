"""The values that a kernel sends with a display, as the text of a JSON object. A cell can forge it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost
from kernelexec.common.sizes import MIB
from kernelexec.guest.constants import VALUES_FORM as VALUES_FORM
from kernelexec.result import Table

_MOST_PARSED_BYTES = 256 * MIB


def read_values(form: str) -> dict[str, Any]:
    """It may have `table`, `json`, `chart` or `is_left_out`. This blocks."""
    (values,) = _read_all([form])
    return values


def _read_all(forms: Iterable[str]) -> Iterator[dict[str, Any]]:
    """They share the room."""
    room = _MOST_PARSED_BYTES
    for form in forms:
        encoded = form.encode(errors="replace")
        room -= parsed_cost(encoded)
        yield _parsed(encoded) if room >= 0 else {"is_left_out": True}


def _parsed(encoded: bytes) -> dict[str, Any]:
    try:
        values = from_json(encoded, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def table_in(values: dict[str, Any]) -> Table | None:
    match values.get("table"):
        case {"columns": dict(columns), "index": list() | None as index, "row_count": int(row_count)}:
            if all(isinstance(column, list) for column in columns.values()):
                return Table(columns, index, row_count)
    return None


def tables_in(forms: Iterable[str]) -> tuple[list[Table], bool]:
    """And whether any was left out. This blocks."""
    found = list(_read_all(forms))
    return list(filter(None, map(table_in, found))), any(values.get("is_left_out") for values in found)
