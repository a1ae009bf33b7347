"""The parts of a snapshot that the host reads or changes."""

import io
import json
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from kernelexec import SnapshotError
from kernelexec.export.entries import Note
from kernelexec.export.notebook import build_notebook
from kernelexec.snapshots import file as snapshot_file
from kernelexec.snapshots import history
from kernelexec.snapshots.masks import Masker, Replacer, unmasking

WHOLE = (ROOT / "tests/stored/version-1.snapshot").read_bytes()
CONTENTS = snapshot_file.read(io.BytesIO(WHOLE))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.integers(0, len(WHOLE) - 1))
def test_a_snapshot_that_is_cut_anywhere_is_refused(size):
    with pytest.raises(SnapshotError):
        snapshot_file.read(io.BytesIO(WHOLE[:size]))


@given(st.integers(0, 70) | st.integers(-50, -1) | st.integers(0, len(WHOLE) - 1), st.integers(1, 255))
def test_a_change_to_any_byte_is_noticed(place, bits):
    changed = bytearray(WHOLE)
    changed[place] ^= bits
    with pytest.raises(SnapshotError):
        snapshot_file.read(io.BytesIO(changed))


def test_a_later_version_says_so():
    with pytest.raises(SnapshotError, match=r"version 2.*Upgrade"):
        snapshot_file.read(io.BytesIO(WHOLE[:19] + b"\2" + WHOLE[20:]))


def sealed(notebook, manifest):
    body = (
        WHOLE[: CONTENTS.manifest.end_of_parts] + notebook + manifest + struct.pack(">QQ", len(notebook), len(manifest))
    )
    return io.BytesIO(body + struct.pack(">I", zlib.crc32(body)) + WHOLE[:16])


def encoded(entries):
    return b"".join(history.encode(entries, {}))


@given(st.lists(st.text().map(Note), max_size=5), st.integers(40, 3000))
def test_a_history_comes_back_however_its_pieces_are_cut(notes, piece_size):
    entries = [*notes, *CONTENTS.entries, *notes]
    whole = encoded(entries)
    assert history.decode(whole[start : start + piece_size] for start in range(0, len(whole), piece_size)) == entries


def test_a_history_that_is_cut_at_the_end_of_a_line_is_refused():
    with pytest.raises(ValueError, match="cut short"):
        history.decode([encoded(CONTENTS.entries).rpartition(b"\n")[0]])


def test_many_short_lines_count_together_against_the_memory(monkeypatch):
    monkeypatch.setattr("kernelexec.snapshots.manifest._MOST_STRUCTURE_BYTES", 100_000)
    with pytest.raises(ValueError, match="more than"):
        history.decode(history.encode([Note("")] * 1000, {}))


@given(st.data(), JSON)
def test_any_forged_field_gives_an_error_or_a_notebook(data, value):
    entries = [entry for line in encoded(CONTENTS.entries).splitlines() for entry in json.loads(line)["entries"]]
    sections = [{"entries": entries, "images": {}}, CONTENTS.manifest.model_dump(mode="json")]
    holder, key = sections, data.draw(st.integers(0, 1))
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 9)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = value
    try:
        contents = snapshot_file.read(sealed(*(json.dumps(section).encode() for section in sections)))
    except SnapshotError as error:
        assert "damaged" in str(error)
    else:
        assert build_notebook(contents.entries)["nbformat"] == 4
        assert history.decode(history.encode(contents.entries, {})) == contents.entries


def test_json_that_would_fill_the_memory_is_refused_unparsed():
    bomb = b"[]," * 4_000_000
    with pytest.raises(SnapshotError, match="more than"):
        snapshot_file.read(sealed(b"[%b[]]" % bomb, CONTENTS.manifest.model_dump_json().encode()))


@given(st.lists(st.sampled_from([b"aaaabbbbcccc", b"aaaabbbbcccc-and-more", b"aaaab", b"c", b"-"])), st.integers(1, 30))
def test_values_are_masked_however_the_stream_is_cut_and_come_back(words, piece_size):
    variables = {"SHORT": "aaaabbbbcccc", "LONG": "aaaabbbbcccc-and-more"}
    original = b"".join(words)

    def through(replacer, data):
        for start in range(0, len(data), piece_size):
            replacer.write(data[start : start + piece_size])
        replacer.flush()

    masker, masked, restored = Masker(variables), bytearray(), bytearray()
    through(masker.in_front_of(masked.extend), original)
    assert len(masked) == len(original) and b"aaaabbbbcccc" not in masked and b"-and-more" not in masked
    through(Replacer(unmasking(masker.masks(), masker.salt, variables), restored.extend), bytes(masked))
    assert restored == original
    assert unmasking(masker.masks(), masker.salt, {"SHORT": "another-value"}) == {}
