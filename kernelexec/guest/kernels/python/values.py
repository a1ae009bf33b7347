"""A display's values as JSON, beside its text: those of a data frame, and on request of a list, a dict or a chart."""

import datetime
import json
import math
import sys
from typing import Any

from IPython.core.formatters import BaseFormatter

from ...constants import VALUES_FORM

_LEFT_OUT = json.dumps({"is_left_out": True})
_LONGEST_FORM = 16 * 2**20  # With more, the whole display could be left out for its size.


class ValuesFormatter(BaseFormatter):
    format_type = VALUES_FORM
    table_cells = 0
    imitates_e2b = False

    def __call__(self, value: Any) -> str | None:
        try:
            values = self._values_of(value)
            form = json.dumps(_plain(values), allow_nan=False, ensure_ascii=False) if values else None
        except Exception:  # The other forms show the value all the same. Only a frame's values are promised.
            return _LEFT_OUT if _is_a(value, "pandas", "DataFrame") or _is_a(value, "polars", "DataFrame") else None
        return _LEFT_OUT if form and len(form) > _LONGEST_FORM else form

    def _values_of(self, value: Any) -> dict[str, Any] | None:
        if self.table_cells and _is_a(value, "pandas", "DataFrame"):
            return {"table": _pandas_table(value, self.table_cells)}
        if self.table_cells and _is_a(value, "polars", "DataFrame"):
            first_rows = value.head(self.table_cells // max(1, value.width))
            return {"table": {"columns": first_rows.to_dict(as_series=False), "index": None, "row_count": len(value)}}
        if self.imitates_e2b and isinstance(value, list | dict):
            return {"json": _plain(value, is_strict=True)}
        if self.imitates_e2b and _is_a(value, "matplotlib.figure", "Figure"):
            from e2b_charts import chart_figure_to_dict

            return {"chart": chart_figure_to_dict(value)}
        return None


def _is_a(value: Any, module: str, name: str) -> bool:
    """With no import: if the cell has not loaded the module, it has no such value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _pandas_table(frame: Any, most_cells: int) -> dict[str, Any]:
    first_rows = frame.iloc[: most_cells // max(1, len(frame.columns))]
    columns: dict[str, Any] = {}
    for label, column in first_rows.items():
        name = str(label)
        while name in columns:
            name += "_"
        columns[name] = column.tolist()
    index = first_rows.index.tolist()
    is_only_numbered = all(type(label) is int and label == number for number, label in enumerate(index))
    return {"columns": columns, "index": None if is_only_numbered else index, "row_count": len(frame)}


def _plain(value: Any, *, is_strict: bool = False) -> Any:
    """What JSON has no type for becomes text. If `is_strict`, only a date does, and the rest raises TypeError."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item, is_strict=is_strict) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, is_strict=is_strict) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat() if value == value else None  # pandas' NaT is a date too.
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if _is_a(value, "numpy", "datetime64") or _is_a(value, "numpy", "clongdouble"):
        return str(value)
    if _is_a(value, "numpy", "floating"):
        return _plain(float(value))
    if _is_a(value, "numpy", "generic") or _is_a(value, "numpy", "ndarray"):
        return _plain(value.tolist(), is_strict=is_strict)
    if is_strict:
        raise TypeError("not a value of JSON")
    return str(value)
