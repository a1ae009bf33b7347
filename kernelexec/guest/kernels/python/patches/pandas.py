"""pandas."""

import io
import os
from typing import Any


def show_all_columns(pandas: Any) -> None:
    """A model cannot scroll, and takes "..." for data."""
    pandas.set_option("display.max_columns", None, "display.width", 200)


def print_as_in_a_script(pandas: Any) -> None:
    """A grader compares the text."""
    pandas.set_option("display.max_columns", 0, "display.width", 80)


def warm_up(pandas: Any) -> None:
    table = pandas.read_csv(io.StringIO("key,value\na,1\nb,2.5\n"))
    for shown in (table.groupby("key").sum(), table.describe(), table.merge(table)):
        repr(shown)
        shown.to_csv()
        shown._repr_html_()


def read_variables(pandas: Any) -> None:
    """Honour those that the cell has set before its import."""
    for name in ("infer_string", "distinguish_nan_and_na", "python_scalars"):
        value = os.environ.get(f"PANDAS_FUTURE_{name.upper()}")
        if value in ("0", "1") and name in dir(pandas.options.future):
            pandas.set_option(f"future.{name}", value == "1")
