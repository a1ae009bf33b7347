import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from kernelexec.common.json_cost import parsed_cost, structure_cost, text_cost_by_string


@pytest.mark.parametrize("item", [[], {}, [[1.5]], {"key": [1000]}, 1.5, "ab", "\U0001f600" + "a" * 99, None], ids=str)
def test_the_cost_is_no_less_than_what_parsing_takes_and_not_far_above(item):
    encoded = json.dumps([item] * 20_000, ensure_ascii=False).encode()
    tracemalloc.start()
    value = from_json(encoded, cache_strings=False)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(value) == 20_000 and taken <= parsed_cost(encoded) <= 6 * taken


@given(st.lists(st.sampled_from([0, 1, 65_530, 65_533, 65_534, 65_536, 200_000]), min_size=1, max_size=6))
def test_long_strings_hide_no_value_between_them(lengths):
    def cost_with(texts):
        return structure_cost(json.dumps([{"a": text} for text in texts]).encode())

    assert cost_with("x" * length for length in lengths) == cost_with("" for _ in lengths)


@given(st.text(st.sampled_from('[{,:"\\a')))
def test_marks_within_a_string_cost_nothing(text):
    padding = "[" * 1000
    assert structure_cost(json.dumps([text + padding, [text]]).encode()) == structure_cost(
        json.dumps([padding, [""]]).encode()
    )


@given(st.lists(st.text('a":\\\N{SNAKE}'), max_size=6), st.booleans())
def test_an_emoji_widens_its_own_string_and_not_a_large_one_in_another_field(texts, is_escaped):
    encoded = json.dumps(
        {"a": "x" * 10_000, "b": "", "c": texts, "d": "x" * 10_000}, ensure_ascii=is_escaped, separators=(",", ":")
    ).encode()
    taken = 20_000 + sum(len(text) * (4 if "\N{SNAKE}" in text else 1) for text in texts)
    assert taken <= text_cost_by_string(encoded) <= 20_000 + 4 * (len(encoded) - 20_000)
