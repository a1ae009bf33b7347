import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelexec.common.text import TerminalFilter, clip, plain
from kernelexec.execution.clipping import ClippedLog

TERMINAL = st.lists(
    st.sampled_from([*"ab é\r\n\t\b\x07\x1b\x9b[];m0A", "\x1b[31m", "\x1b[A", "\x1b[2J", "\x1b]0;t\x07"])
).map("".join)


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("a\r\nb\r\n", "a\nb\n"),
        ("10%\r50%\r100%\ndone", "100%\ndone"),
        ("long text\rok\r", "ok"),
        ("ab\b\bcd", "cd"),
        ("one 0\ntwo 0\n\x1b[2A\x1b[2Kone 1\ntwo 1\n", "one 1\ntwo 1\n"),
        ("\x1b[1;31mred\x1b[0m \x1b]8;;x\x1b\\link", "red link"),
    ],
)
def test_plain_text_is_what_a_terminal_would_show(raw, shown):
    assert plain(raw) == shown


@given(TERMINAL | st.text())
def test_plain_text_has_no_control_codes_and_is_stable(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", plain(text))
    assert plain(plain(text)) == plain(text)


@given(st.lists(TERMINAL))
def test_only_colour_reaches_a_terminal_however_the_text_is_split(pieces):
    terminal = TerminalFilter()
    shown = "".join(map(terminal.feed, pieces))
    assert not re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[0-9;:]*m", "", shown))


def test_a_colour_split_in_two_is_kept():
    terminal = TerminalFilter()
    assert terminal.feed("a\x1b[3") + terminal.feed("1mb") == "a\x1b[31mb"


def accounts_for(original, kept):
    head, count, tail = re.fullmatch(r"(?s)(.*)\n\[\.\.\. ([\d,]+) characters cut \.\.\.\]\n(.*)", kept).groups()
    return (
        original.startswith(head)
        and original.endswith(tail)
        and len(head + tail) + int(count.replace(",", "")) == len(original)
    )


@given(st.text(max_size=400), st.integers(50, 200))
def test_a_clip_fits_and_counts_what_it_cut(text, limit):
    kept = clip(text, limit)
    assert len(kept) <= limit
    assert kept == text if len(text) <= limit else accounts_for(text, kept)


@given(st.lists(st.text(max_size=60)), st.integers(2, 100))
def test_a_stream_is_cut_alike_however_it_arrives(pieces, limit):
    stream, whole = ClippedLog(limit), "".join(pieces)
    for piece in pieces:
        stream.add_text("stdout", piece)
    assert stream.cut == max(0, len(whole) - limit)
    assert accounts_for(whole, stream.text()) if stream.cut else stream.text() == whole


@given(st.lists(st.tuples(st.sampled_from(["stdout", "stderr", ""]), st.text(min_size=1, max_size=30))))
def test_displays_outlive_the_text_around_them(events):
    log = ClippedLog(100)
    for stream, text in events:
        log.add_text(stream, text) if stream else log.add_item([text])
    assert [item for stream, item in log.pieces() if not stream] == [[text] for stream, text in events if not stream]


def test_the_tail_survives_a_long_mix_of_streams_and_displays():
    log = ClippedLog(1000)
    for n in range(5000):
        log.add_text(("stdout", "stderr")[n % 2], f"{n}\n")
        if n % 7 == 0:
            log.add_item(None)
    tail = "".join(text for stream, text in log.pieces() if stream).rpartition("...]")[2]
    assert tail.endswith("4995\n4996\n4997\n4998\n4999\n")
