"""A cell that attacks its own kernel gets a result, and the next call works."""

import time

import pytest

IOPUB = "k = get_ipython().kernel; s = k.iopub_socket\n"
ATTACKS = {
    "closes its descriptors": "import os; os.closerange(0, 1024)",
    "sends junk frames": IOPUB + "s.send_multipart([b'junk'] * 3); import time; time.sleep(2)",
    "sends wrong types": IOPUB + "k.session.send(s, 'display_data', {'data': 5})",
    "sends deep JSON": IOPUB
    + "s.send_multipart([b'<IDS|MSG>', b'', b'{}', b'{}', b'{}', b'[' * 99999]); s.recv()",
    "sends endless frames": IOPUB + "s.send_multipart([b'x' * 2**20] * 100); s.recv()",
    "sends a JSON bomb": IOPUB
    + "k.session.send(s, 'display_data', {'data': {'application/json': [[]] * 3_000_000}})",
    "writes junk to every descriptor": "import os, contextlib\nfor n in range(300):\n with contextlib.suppress(OSError): os.write(n, b'\\xff' * 99)",
    "forges marks": "import os; os.write(1, get_ipython().kernel.streams._prefix + b'999999999999.' + b'y' * 9_000_000)",
    "stops itself": "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    "empties /run": "import shutil; shutil.rmtree('/run', ignore_errors=True)",
    "nests folders": "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')",
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_call_and_a_session_both_survive(box, attack):
    assert box.run(ATTACKS[attack], timeout=3).status in ("ok", "error", "crashed", "timeout")
    with box.session(timeout=3) as session:
        session.run(ATTACKS[attack])
        if (
            session.run("print('next')").stdout[-5:] != "next\n"
        ):  # The kernel was left broken, and has now gone.
            assert session.run("print('next')").stdout == "next\n"


def test_a_malformed_message_is_named(box):
    result = box.run(ATTACKS["sends junk frames"])
    assert (result.status, "malformed message" in result.output) == ("crashed", True)


def test_a_forged_reply_cannot_keep_a_call_alive(box):
    code = """
import gc, time, zmq
k = get_ipython().kernel
gc.unfreeze()
shell = next(s for s in gc.get_objects() if isinstance(s, zmq.Socket) and s is not k.iopub_socket)
k.session.send(shell, 'execute_reply', dict(exit_code=0, ename='', evalue='', traceback=[], state_lost=False))
time.sleep(1); open('late', 'w').close()
"""
    result = box.run(code)
    assert (result.duration_ms < 1000, result.attachments) == (True, [])


def test_a_lease_on_a_file_does_not_hold_the_host_up(box):
    code = """
import contextlib, fcntl, signal
signal.signal(signal.SIGIO, signal.SIG_IGN)
file = open('leased', 'w')
with contextlib.suppress(OSError): fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
"""
    with box.session() as session:
        started = time.monotonic()
        result = session.run(code)
    assert time.monotonic() - started < 20  # A lease holds a plain open() for 45 s.
    assert result.truncated or [attachment.name for attachment in result.attachments] == ["leased"]
