import ntpath
import os
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelexec import Attachment
from kernelexec.common.names import by_importance, check_name, portable_part, readable_names

PARTS = st.lists(st.sampled_from([*'a.\\: *?"\n', "..", "C:", "nul", "COM1", "é"]), min_size=1, max_size=6).map("".join)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("..\\..\\x.txt", ".._.._x.txt"),
        ("C:\\x.txt", "C__x.txt"),
        ("a.txt:stream", "a.txt_stream"),
        ("NUL.txt", "_NUL.txt"),
        (".. /x", ".._/x"),
        ("résumé (1).txt", "résumé (1).txt"),
    ],
)
def test_an_attachment_is_saved_under_a_name_that_is_safe_everywhere(tmp_path, name, saved):
    assert Attachment(name, "text/plain", b"x").save(tmp_path) == tmp_path / saved


@given(PARTS)
def test_windows_reads_a_portable_part_as_one_ordinary_name(part):
    safe = portable_part(part)
    assert ntpath.split(ntpath.normpath(ntpath.join("C:\\out", safe))) == ("C:\\out", safe)
    assert not PureWindowsPath(safe).is_reserved()
    assert safe == safe.rstrip(". ")


@given(st.sets(st.lists(st.sampled_from([b"a", b"\xe9", b"%E9", b"\xff" * 60]), min_size=1, max_size=4).map(b"".join)))
def test_every_name_on_disk_gets_a_valid_name_of_its_own(raw_names):
    names = set(map(os.fsdecode, raw_names))
    renamed = readable_names(names)
    assert len({check_name(renamed.get(name, name)) for name in names}) == len(names)


def test_many_small_files_of_one_kind_do_not_come_before_the_one_of_another():
    sizes = {f"{folder}{n}.txt": 1 for folder in (".git/", "parts/", "") for n in range(99)}
    order = by_importance(sizes | {"report.pdf": 10**6})
    assert "report.pdf" in order[:3]
    assert all(name.startswith(".git/") for name in order[-99:])
