import base64
import html

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelexec.execution.displays import Media, display_parts
from kernelexec.execution.html_text import html_text

WORDS = st.text("abc<>&\"'é1", min_size=1, max_size=6)
JUNK = st.lists(
    st.sampled_from(
        [
            *"<>/=\"' a\n",
            "<td",
            "<tr>",
            " rowspan=9",
            " colspan=",
            "<!--",
            "<script",
            "<pre>",
            "<a href=",
            "<audio",
        ]
    )
).map("".join)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            "<style>p {}</style><P title='a>b'>One\n  two</P><!-- no --><ul><li>x<li>y</ul>",
            "One two\n- x\n- y",
        ),
        ("<pre>a\n  b</pre>", "a\n  b"),
        ("m<sup>2</sup>, 1 < 2, <a href='/x'>link</a>", "m^2, 1 < 2, link (/x)"),
        (
            "<table><tr><th rowspan=2>k<td>1<td>2<tr><td colspan=2>3<td><p>4</p></table>",
            "k | 1 | 2\n| 3 | | 4",
        ),
        ("<video src='a.mp4'>Your browser cannot.</video>", "[video at a.mp4]"),
    ],
)
def test_the_text_is_what_a_browser_shows(markup, text):
    assert html_text(markup, 99) == text


@given(st.lists(st.lists(WORDS, min_size=1, max_size=4), min_size=1, max_size=4))
def test_every_cell_of_a_table_keeps_its_place(rows):
    markup = "".join("<tr>" + "".join(f"<td>{html.escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    assert [line.split(" | ") for line in html_text(f"<table>{markup}</table>", 99).split("\n")] == rows


@given(JUNK)
def test_junk_gives_text_of_a_bounded_size(markup):
    assert len(html_text(markup, 10**6)) <= 50 * len(markup)


@pytest.mark.parametrize("piece", ["<", "<a ", '<a b="', "<!--", "<script>", "<a b =  ", "<svg></svg "])
def test_a_megabyte_of_unfinished_markup_is_read_in_one_pass(piece):
    # A second pass for each piece would take hours, and so meet the suite's time limit.
    assert len(html_text(piece * (2**20 // len(piece)), 10**6)) <= 2**20


def test_a_cut_is_announced():
    assert html_text("<p>a</p><p>b</p>", 2) == "a\n[The rest of this display is left out.]"


@given(st.binary(min_size=24, max_size=300), st.sampled_from([base64.b64encode, base64.encodebytes]))
def test_embedded_data_comes_out_whole_and_never_as_text(data, encode):
    markup = f"before<img src='data:image/png;base64,{encode(data).decode()}'>after"
    before, media, after = display_parts({"text/html": markup})
    assert isinstance(media, Media)
    assert (before, media.decode(), after) == ("before ", data, " after")


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<tr><td><LOD</td><td>x<y</td><td>a<b and c</td></tr>", "<LOD | x<y | a<b and c"),
        ('x<span style="display: none">9<span>9</span>9</span>y', "xy"),
    ],
)
def test_unescaped_values_are_kept_and_hidden_ones_are_not(markup, text):
    assert html_text(markup, 100) == text
