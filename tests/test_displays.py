"""What a model reads of a rich value, and what becomes an attachment."""

import re

import pytest
from support import PNG

BASE64 = re.compile(r"[A-Za-z0-9+/]{60}")
PICTURE = "import base64, io; from PIL import Image; Image.effect_noise((20, 20), 9).save(b := io.BytesIO(), 'png'); url = 'data:image/png;base64,' + base64.b64encode(b.getvalue()).decode()\n"


@pytest.mark.parametrize(
    ("code", "output"),
    [
        (
            "import pandas as pd; pd.DataFrame({'rain': [1.26]}, ['Alder']).style.format('{:.1f}')",
            "| rain\nAlder | 1.3\n",
        ),
        (
            "from statsmodels.iolib.table import SimpleTable; SimpleTable([[1, 2]], ['a', 'b'])",
            "a | b\n1 | 2\n",
        ),
        ("class A:\n def _repr_html_(self): return '<h1>Total</h1><p>4 &lt; 5</p>'\nA()", "Total\n4 < 5\n"),
        ("class A:\n def _repr_markdown_(self): return '# Total'\nA()", "# Total\n"),
        ("from IPython.display import JSON; JSON({'a': None})", '{"a": null}\n'),
        (
            PICTURE
            + "class A:\n def __repr__(self): return '<Molecule: C6H6>'\n def _repr_png_(self): return b.getvalue()\nA()",
            "<Molecule: C6H6>\n[image: figure-1.png]\n",
        ),
        (
            PICTURE + "from IPython.display import Markdown; Markdown(f'See ![it]({url}).')",
            "See ![it]([image: figure-1.png]).\n",
        ),
    ],
)
def test_a_value_gives_its_content(box, code, output):
    assert box.run(code).output == output


@pytest.mark.parametrize(
    ("code", "mime_type", "start"),
    [
        (PICTURE + "display(HTML(f'<img src=\"{url}\">'))", "image/png", PNG),
        ("Audio([0, 1, 0, -1] * 99, rate=8000)", "audio/wav", b"RIFF"),
        ("Video(b'\\0\\0\\0 ftypisom' * 9, embed=True, mimetype='video/mp4')", "video/mp4", b"\0\0\0 ftyp"),
        ("display({'application/pdf': 'JVBERi0xLjQK'}, raw=True)", "application/pdf", b"%PDF"),
        (
            "HTML('<a download href=\"data:text/csv;base64,' + 'YSxi' * 20 + '\">Get it</a>')",
            "text/csv",
            b"a,b",
        ),
        (
            "import matplotlib.pyplot as p, matplotlib.animation as a; f = a.FuncAnimation(p.figure(), lambda n: p.plot([n]), 2); page = f.to_jshtml(); p.close(); HTML(page)",
            "text/html",
            b"\n<link",
        ),
    ],
)
def test_embedded_media_become_attachments(box, code, mime_type, start):
    result = box.run("from IPython.display import HTML, Audio, Video\n" + code)
    (attachment,) = result.attachments
    assert (attachment.mime_type, attachment.data[: len(start)]) == (mime_type, start)
    assert attachment.name in result.output
    assert not BASE64.search(result.output)


ALTAIR = "import altair as alt; chart = alt.Chart(alt.Data(values=[{'n': 4711}])).mark_bar().encode(x='n:Q')\n"
BOKEH = "from bokeh.plotting import figure, output_notebook, show; chart = figure(); chart.line([1, 2], [4711, 3])\n"


@pytest.mark.parametrize(
    ("package", "code"),
    [
        ("altair", ALTAIR + "chart"),
        ("altair", ALTAIR + "chart.show()"),
        ("bokeh", BOKEH + "show(chart)"),
        ("bokeh", BOKEH + "output_notebook(); show(chart)"),
        ("bokeh", BOKEH + "chart"),
    ],
)
def test_an_interactive_chart_is_a_page(box, package, code):
    result = box.run(code, packages=[package])
    (page,) = result.attachments
    assert (page.name, page.mime_type, b"4711" in page.data) == ("figure-1.html", "text/html", True)
    assert result.output in ("[figure: figure-1.html]\n", "alt.Chart(...)\n[figure: figure-1.html]\n")


@pytest.mark.parametrize("ending", ["widget", "print(widget)"])
def test_an_r_widget_is_a_page(box, ending):
    code = f"widget <- htmlwidgets::createWidget('none', list(n = 4711), package = 'htmlwidgets'); {ending}"
    result = box.run(code, language="r")
    assert (result.output, b"4711" in result.attachments[0].data) == ("[figure: figure-1.html]\n", True)


def test_a_value_with_text_of_its_own_needs_no_page(box):
    result = box.run("from sklearn.linear_model import Ridge; Ridge(alpha=2)")
    assert (result.output, result.attachments) == ("Ridge(alpha=2)\n", [])


def test_a_result_shows_in_the_callers_notebook_without_the_cells_html(box):
    from IPython.core.formatters import DisplayFormatter

    result = box.run(
        PICTURE + "print('<script>'); display({'text/html': '<b onclick=x>hi</b>'}, raw=True); Image.open(b)"
    )
    bundle, _ = DisplayFormatter().format(result)
    assert bundle["text/plain"] == result.output
    assert re.findall(r"<(\w+)", bundle["text/html"]) == ["pre", "img"]
    assert bundle["image/png"] in bundle["text/html"]
