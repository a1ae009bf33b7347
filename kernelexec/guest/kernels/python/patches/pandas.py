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
    """The steps that most analyses have."""
    read = pandas.read_csv(io.StringIO("key,value,day\na,1,2000-01-01\nb,2.5,2000-01-02\n"))
    table = pandas.DataFrame({"key": ["a", "b"], "count": range(2)}).merge(read)
    table["day"] = pandas.to_datetime(table["day"])
    table["share"] = table.value * 100 / table["count"].sum()
    chosen = table[table.value > 1].dropna().sort_values("value").head()
    groups = read.groupby("key")
    for shown in (chosen, groups.sum(), groups.value.agg(["mean", "min"]), read.describe()):
        repr(shown)
        shown.to_csv()
        shown._repr_html_()
    repr(table["key"].value_counts())


def read_variables(pandas: Any) -> None:
    """Honour those that the cell has set before its import."""
    for name in ("infer_string", "distinguish_nan_and_na", "python_scalars"):
        value = os.environ.get(f"PANDAS_FUTURE_{name.upper()}")
        if value in ("0", "1") and name in dir(pandas.options.future):
            pandas.set_option(f"future.{name}", value == "1")
