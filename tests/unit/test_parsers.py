"""The parsers of data from a sandbox, on good data split anywhere and on junk."""

import contextlib
import json

import nbformat
from hypothesis import given
from hypothesis import strategies as st

from kernelexec.config import Settings
from kernelexec.execution import messages, outcome, zmtp
from kernelexec.execution.attachments import collect
from kernelexec.execution.ordering import Sequencer
from kernelexec.execution.report import model_text
from kernelexec.execution.transcript import Transcript
from kernelexec.sandbox.limits.cgroups import read_counters
from kernelexec.sandbox.network.proxy import parse_request

WORDS = st.sampled_from(
    [
        "data",
        "metadata",
        "transient",
        "display_id",
        "text/plain",
        "text/html",
        "image/png",
        "application/json",
        "application/vnd.plotly.v1+json",
        "name",
        "text",
        "stdout",
        "wait",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
KINDS = st.sampled_from(
    [
        "display_data",
        "update_display_data",
        "execute_result",
        "clear_output",
        "stream",
        "execute_reply",
        "other",
    ]
)


def split(data, random):
    cuts = sorted(random.randint(0, len(data)) for _ in range(random.randint(0, 8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@given(st.lists(st.lists(st.binary(max_size=300), min_size=1, max_size=5)), st.randoms())
def test_frames_come_out_as_they_went_in_or_are_skipped_for_size(sent, random):
    decoder = zmtp.Decoder(limit=200)
    pieces = split(zmtp.HANDSHAKE + b"".join(map(zmtp.encode, sent)), random)
    assert [m for piece in pieces for m in decoder.feed(piece)] == [
        f if sum(map(len, f)) <= 200 else None for f in sent
    ]


@given(st.lists(st.binary()))
def test_junk_frames_are_refused_and_never_held(pieces):
    decoder = zmtp.Decoder(limit=50)
    with contextlib.suppress(zmtp.ProtocolError):
        for piece in [zmtp.HANDSHAKE, *pieces]:
            assert all(frames is None or sum(map(len, frames)) <= 50 for frames in decoder.feed(piece))
            assert len(decoder._buffer) < 60


@given(
    st.lists(
        st.binary(max_size=20) | st.just(b"<IDS|MSG>") | JSON.map(lambda v: json.dumps(v).encode()),
        max_size=8,
    )
)
def test_junk_is_not_a_message(frames):
    with contextlib.suppress(zmtp.ProtocolError):
        assert isinstance(messages.parse(frames, 2**20).content, dict)


@given(
    st.lists(
        st.tuples(
            KINDS,
            st.dictionaries(WORDS, JSON)
            | st.fixed_dictionaries(
                {"data": st.dictionaries(WORDS, JSON)}, optional={"transient": JSON, "metadata": JSON}
            ),
        ),
        max_size=6,
    )
)
def test_any_messages_make_valid_outputs(sent):
    transcript = Transcript(settings := Settings())
    for kind, content in sent:
        with contextlib.suppress(zmtp.ProtocolError):
            transcript.add_message(messages.parse(messages.request(kind, content, {}), 2**20))
    outputs = transcript.outputs()
    nbformat.validate(nbformat.v4.new_code_cell(outputs=nbformat.from_dict(outputs)), "code_cell", 4)
    assert len(model_text(outputs, collect(None, {}, set(), settings, outputs).display_texts, [], 200, 0)[0]) <= 200


@given(st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.text(min_size=1, max_size=9))), st.randoms())
def test_order_is_restored_however_the_pipes_are_read(writes, random):
    pipes, count = [b"", b""], 0

    def mark():
        nonlocal count
        count += 1
        pipes[:] = [pipe + b"\xfftoken%012d." % count for pipe in pipes]

    for stream, text in writes:
        stream == "stderr" and mark()
        pipes[stream == "stderr"] += text.encode()
        stream == "stderr" and mark()
    mark()
    reads, order, seen = [split(pipe, random) for pipe in pipes], Sequencer("token"), []
    while waiting := [index for index in (0, 1) if reads[index]]:
        order.add_bytes(index := random.choice(waiting), reads[index].pop(0))
        seen += order.release()
    assert [(stream, c) for stream, text in seen for c in text] == [
        (stream, c) for stream, text in writes for c in text
    ]


@given(st.binary(), st.randoms())
def test_any_bytes_decode_as_they_would_whole(data, random):
    order = Sequencer("token")
    for piece in split(data, random):
        order.add_bytes(0, piece)
    order.end_text()
    assert "".join(text for _, text in order.release(everything=True)) == data.decode(errors="replace")


@given(st.integers())
def test_any_exit_code_is_reported_in_range(code):
    assert 0 <= (end := outcome.from_exit_code(code)).exit_code < 256
    assert (end.status == "ok") == (code == 0)


@given(st.binary(), st.sampled_from([b"", b"GET http://", b"CONNECT "]))
def test_junk_is_no_request_to_the_proxy_and_no_count(junk, start):
    assert min(read_counters(junk, junk).values(), default=0) >= 0
    with contextlib.suppress(ValueError):
        host, port, _ = parse_request(start + junk + b" HTTP/1.1\r\n\r\n")
        assert host.isascii() and host.isprintable() and " " not in host and 0 < port < 65536


MARKS = st.builds(
    lambda number, flag: b"\xfftoken%012d%b" % (number, flag), st.integers(0, 30), st.sampled_from([b".", b"b"])
)


@given(st.lists(st.tuples(st.integers(0, 1), MARKS | st.just(b"\xfftok") | st.just(b"text"))), st.randoms())
def test_forged_marks_lose_no_text(writes, random):
    order = Sequencer("token")
    for stream, data in writes:
        for piece in split(data, random):
            order.add_bytes(stream, piece)
    order.end_text()
    released = list(order.release(everything=True))
    for stream, name in enumerate(("stdout", "stderr")):
        assert "".join(text for kind, text in released if kind == name).count("text") == writes.count((stream, b"text"))
