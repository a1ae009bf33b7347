"""A data frame's values, beside its text."""

import pytest

from kernelexec import Result, Table

pytestmark = pytest.mark.interface
COLUMNS = {
    "n": [1, None],
    "x": [0.1 + 0.2, "-Infinity"],
    "text": ['"\\\né', None],
    "flag": [True, False],
    "kind": ["u", None],
}
FRAMES = {
    "python": """import pandas as pd
pd.DataFrame({"n": pd.array([1, None]), "x": [0.1 + 0.2, -float("inf")], "text": ['"\\\\\\né', None],
              "flag": [True, False], "kind": pd.Categorical(["u", None])}, index=["p", "q"])""",
    "r": """data.frame(n = c(1L, NA), x = c(0.1 + 0.2, -Inf), text = c('"\\\\\\né', NA),
           flag = c(TRUE, FALSE), kind = factor(c("u", NA)), row.names = c("p", "q"))""",
}


@pytest.mark.parametrize("language", FRAMES)
def test_a_frame_gives_its_exact_values(box, language):
    result = box.run(FRAMES[language], language=language)
    assert result.tables == [Table(COLUMNS, ["p", "q"], 2)]
    assert Result.from_dict(result.to_dict()).tables == result.tables


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "import pandas; pandas.DataFrame({'a': range(1, 99), 'b': 1})"), ("r", "data.frame(a = 1:98, b = 1)")],
)
def test_a_large_frame_gives_its_first_rows_and_says_so(box, language, code):
    heard = []
    result = box.run(code, language=language, max_table_cells=5, on_output=heard.append)
    (table,) = result.tables
    assert (table, table.truncated) == (Table({"a": [1, 2], "b": [1, 1]}, None, 98), True)
    assert "kernelexec" not in repr([result.outputs, [chunk.output for chunk in heard]])
    assert box.run(code, language=language, max_table_cells=0).tables == []


def test_columns_of_one_name_are_all_kept(box):
    code = (
        "import pandas as pd; pd.DataFrame([[2**62 + 1, 0.5, pd.Timestamp('2020-01-02')]], columns=['a', 'a', 'day'])"
    )
    assert box.run(code).tables[0].columns == {"a": [2**62 + 1], "a_": [0.5], "day": ["2020-01-02T00:00:00"]}


@pytest.mark.parametrize(
    "form", ["[", "[]", '{"table": 1}', '{"table": {"columns": {"a": 1}, "index": null, "row_count": 1}}']
)
def test_forged_values_are_passed_over(box, form):
    result = box.run(f"display({{'text/plain': 'shown', 'application/x-kernelexec-values': {form!r}}}, raw=True)")
    assert (result.output, result.tables) == ("shown\n", [])


@pytest.mark.parametrize(
    ("language", "code", "values", "index"),
    [
        ("python", "pd.DataFrame({'a': pd.Categorical([2**62 + 1, None])}, index=pd.array([0, None]))", [2**62 + 1, None], [0, None]),
        ("python", "pd.DataFrame({'a': np.array([1.5, 2], np.longdouble)}, index=[False, True])", [1.5, 2], [False, True]),
        ("python", "pd.DataFrame({'a': pd.to_datetime(['2020-01-02', None])})", ["2020-01-02T00:00:00", None], None),
        ("r", "d <- data.frame(g = c(1, 1)); d$a <- tapply(1:2, d$g, sum)[d$g]; d", [3, 3], None),
        ("r", "data.frame(a = I(c(1.5, NA)))", [1.5, None], None),
        ("r", "data.frame(a = haven::labelled(c(1, 2), c(yes = 1)))", [1, 2], None),
        ("r", "data.frame(a = as.POSIXct('2020-01-01 00:00:00.1', tz = 'UTC'))", ["2020-01-01T00:00:00.100000+0000"], None),
        ("r", "data.frame(a = as.difftime(c(1.5, NA), units = 'mins'), b = Sys.Date())", ["1.5 mins", None], None),
        ("r", "tibble::tibble(a = list(c(x = 1), NULL, 1:2))", [{"x": 1}, None, [1, 2]], None),
        ("r", "tibble::tibble(a = data.frame(n = 1, s = 'x'), m = diag(1))", [{"n": 1, "s": "x"}], None),
    ],
)  # fmt: skip
def test_a_column_of_an_odd_type_keeps_its_values(box, language, code, values, index):
    imports = "import numpy as np, pandas as pd\n" if language == "python" else ""
    (table,) = box.run(imports + code, language=language).tables
    assert (table.columns["a"], table.index) == (values, index)
