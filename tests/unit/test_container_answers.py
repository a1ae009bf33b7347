"""What a container's pid 1 says is a cell's word. Any of it gives a value of the right type, or an OSError."""

import contextlib
import io
import json
import socket
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from kernelexec.sandbox.containers.init_client import ContainerFiles

NUMBERS = st.integers() | st.integers(-40, 40) | st.booleans()
STAMPS = st.dictionaries(st.sampled_from(["work/f", "", "\ud800"]), st.lists(NUMBERS, min_size=4, max_size=6))
VALUES = NUMBERS | STAMPS | st.floats() | st.none() | st.text() | st.lists(NUMBERS)
LINES = VALUES.map(lambda value: json.dumps(value).encode() + b"\n") | st.binary() | st.just(b"[" * 5000 + b"\n")


@contextlib.contextmanager
def answering(data):
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.suppress(OSError):
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield ContainerFiles(SimpleNamespace(dial=lambda _: ours))


@given(st.lists(LINES, max_size=3).map(b"".join))
def test_any_answer_is_a_proper_one_or_an_oserror(data):
    with answering(data) as files:
        assert all(stamp.size >= 0 for stamp in files.scan("work", hidden=True).values())
    with answering(data) as files:
        assert files.size("work/f") >= 0
    with answering(data) as files:
        assert len(files.read("work/f", 3)) <= 3
    with answering(data) as files:
        assert files.put("work/f", io.BytesIO(b"x"), 0o644).size >= 0
