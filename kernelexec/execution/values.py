"""The values that a kernel sends with a display, as the text of a JSON object. A cell can forge it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost
from kernelexec.common.sizes import MIB
from kernelexec.guest.constants import VALUES_FORM as VALUES_FORM
from kernelexec.result import Table

_MOST_PARSED_BYTES = 256 * MIB


def read_values(form: str, room: int = _MOST_PARSED_BYTES) -> dict[str, Any]:
    """It may have `table`, `json`, `chart` or `is_left_out`. This blocks."""
    encoded = form.encode(errors="replace")
    if parsed_cost(encoded) > room:
        return {"is_left_out": True}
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
    room = _MOST_PARSED_BYTES
    found = []
    for form in forms:
        found.append(read_values(form, room))
        room -= parsed_cost(form.encode(errors="replace"))
    return list(filter(None, map(table_in, found))), any(values.get("is_left_out") for values in found)
