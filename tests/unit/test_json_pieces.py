import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from kernelexec.common.json_pieces import json_pieces
from kernelexec.server.bodies import as_json

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=4), inner, max_size=6),
    max_leaves=40,
)


@given(JSON, st.integers(1, 300))
def test_the_pieces_make_the_same_json_whatever_their_size(value, size):
    with mock.patch("kernelexec.common.json_pieces._PIECE_CHARACTERS", size):
        assert b"".join(json_pieces(value, as_json)) == as_json(value)


def test_no_piece_of_a_large_notebook_is_large():
    outputs = [{"data": {"text/plain": "é\n" * 3_000_000, "application/json": list(range(500_000))}}]
    notebook = {"cells": [{"outputs": outputs}, *[{"source": "x" * 100}] * 50_000]}
    pieces = list(json_pieces(notebook, as_json))
    assert json.loads(b"".join(pieces)) == notebook
    assert max(map(len, pieces)) < 2 * 2**20


def test_a_large_value_may_lie_deep():
    value = "x" * 2**20
    for _ in range(190):
        value = [0, value]
    assert b"".join(json_pieces(value, as_json)) == as_json(value)
