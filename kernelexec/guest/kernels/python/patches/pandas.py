"""pandas."""

import io
from typing import Any


def show_all_columns(pandas: Any) -> None:
    """A model cannot scroll, and takes "..." for data."""
    pandas.set_option("display.max_columns", None, "display.width", 200)


def warm_up(pandas: Any) -> None:
    table = pandas.read_csv(io.StringIO("key,value\na,1\nb,2.5\n"))
    for shown in (table.groupby("key").sum(), table.describe(), table.merge(table)):
        repr(shown)
        shown.to_csv()
        shown._repr_html_()
