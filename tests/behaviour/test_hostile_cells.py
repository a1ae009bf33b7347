"""A cell that attacks its own kernel gets a result, and the next call works."""

import secrets
import time

import pytest
from support import eventually, processes_with

IOPUB = "k = get_ipython().kernel; s = k.iopub_socket\n"
# Each with how it may end. An attack that merely raised an exception would prove nothing, and is not among these.
FINE, CRASH, TIMEOUT = {None}, {"Crashed"}, {"Timeout"}
ATTACKS = {
    "closes its descriptors": ({"Crashed", "ExitCode"}, "import os; os.closerange(0, 1024)"),
    "sends junk frames": (CRASH, IOPUB + "s.send_multipart([b'junk'] * 3); import time; time.sleep(2)"),
    "sends wrong types": (CRASH, IOPUB + "k.session.send(s, 'display_data', {'data': 5})"),
    "sends deep JSON": (CRASH, IOPUB + "s.send_multipart([b'<IDS|MSG>', b'', b'{}', b'{}', b'{}', b'[' * 99999]); s.recv()"),
    "sends endless frames": (CRASH, IOPUB + "s.send_multipart([b'x' * 2**20] * 100); s.recv();"),
    "sends a JSON bomb": (FINE, IOPUB + "k.session.send(s, 'display_data', {'data': {'application/json': [[]] * 3_000_000}});"),
    "writes junk to every descriptor": (CRASH, "import os, contextlib\nfor n in range(300):\n with contextlib.suppress(OSError): os.write(n, b'\\xff' * 99)"),
    "forges marks": (FINE, "import os; os.write(1, get_ipython().kernel.streams._prefix + b'999999999999.' + b'y' * 9_000_000)"),
    "stops itself": (TIMEOUT, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"),
    "empties /run": (FINE, "import shutil; shutil.rmtree('/run', ignore_errors=True)"),
    "nests folders": (FINE, "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"),
}  # fmt: skip


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_call_and_a_session_both_survive(box, attack):
    endings, code = ATTACKS[attack]
    timeout = 1 if endings == TIMEOUT else 20
    result = box.run(code, timeout=timeout)
    assert (result.error and result.error.name) in endings, result.output[-500:]
    with box.session() as session:
        session.run(code, timeout=timeout)
        if session.run("print('next')").stdout[-5:] != "next\n":  # The kernel was left broken, and has now gone.
            assert session.run("print('next')").stdout == "next\n"


def test_a_malformed_message_is_named(box):
    _, code = ATTACKS["sends junk frames"]
    assert "malformed message" in box.run(code).output


def test_a_forged_reply_cannot_keep_a_call_alive(box):
    marker = f"987.{secrets.randbelow(10**9)}"
    code = f"""
import gc, subprocess, zmq
k = get_ipython().kernel
gc.unfreeze()
shell = next(s for s in gc.get_objects() if isinstance(s, zmq.Socket) and s is not k.iopub_socket)
child = subprocess.Popen(['sleep', '{marker}'])
k.session.send(shell, 'execute_reply', dict(exit_code=7, ename='', evalue='', traceback=[], state_lost=False))
child.wait()
"""
    assert box.run(code).exit_code == 7  # So the forgery was taken for the reply.
    assert eventually(lambda: not processes_with(marker))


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
