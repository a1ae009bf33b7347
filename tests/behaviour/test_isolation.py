"""What a cell cannot see or do. docs/security.md names these tests."""

import os
import socket

import pytest
from support import eventually


def bash(box, code):
    return box.run(code, language="bash").stdout


def test_there_is_only_loopback_and_names_do_not_resolve(box):
    result = box.run(
        "import socket; print([name for _, name in socket.if_nameindex()]); socket.gethostbyname('example.invalid')"
    )
    assert (result.stdout, result.error.name) == ("['lo']\n", "gaierror")
    assert result.duration_ms < 2000


def test_the_hosts_ports_are_out_of_reach(box):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = box.run(f"import socket; socket.create_connection({listener.getsockname()})")
    assert result.error.name == "ConnectionRefusedError"


def test_a_cell_can_serve_itself_on_loopback(box):
    code = "import socket; s = socket.create_server(('localhost', 0)); socket.create_connection(s.getsockname()); print('up')"
    assert box.run(code).stdout == "up\n"


def test_the_hosts_files_and_variables_are_absent(box, tmp_path):
    (tmp_path / "secret").write_text("x")
    assert bash(box, f"ls -d {tmp_path} {__file__} /work 2>/dev/null") == "/work\n"
    seen = bash(box, "env; cat /proc/*/environ 2>/dev/null")
    assert "HOME=/home/user" in seen
    assert "PYTEST" not in seen
    assert os.environ["PATH"] not in seen


def test_the_image_is_read_only(box):
    code = "for p in / /usr /usr/lib /etc /opt /opt/packages /opt/kernelexec/*; do touch $p/x 2>/dev/null && echo $p; done; echo end"
    assert bash(box, code) == "end\n"


def test_a_cell_has_no_privileges(box, backend):
    status = dict(line.split(":", 1) for line in bash(box, "cat /proc/self/status").splitlines())
    assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapInh", "CapBnd")} == {0}
    assert "0" not in status["Uid"].split()
    if backend != "gvisor":  # Which has a kernel of its own, and does not report these.
        assert (status["NoNewPrivs"].strip(), status["Seccomp"].strip()) == ("1", "2")


@pytest.mark.parametrize(
    "call",
    [
        "libc.unshare(0x10000000)",
        "libc.mount(b'x', b'/tmp', b'tmpfs', 0, None)",
        "libc.ptrace(0, 0, 0, 0)",
        "libc.socket(40, 1, 0)",
    ],
    ids=["user namespace", "mount", "ptrace", "vsock"],
)
def test_dangerous_system_calls_are_refused(box, call):
    assert box.run(f"import ctypes; libc = ctypes.CDLL(None); print({call})").stdout == "-1\n"


def test_a_cell_sees_only_its_own_processes(box):
    with box.session() as neighbour:
        neighbour.run("sleep 987 &", language="bash")
        assert eventually(lambda: "sleep 987" in neighbour.run("ps -eo args", language="bash").stdout)
        seen = bash(box, "ps -eo args")
    assert "ps -eo args" in seen
    assert "987" not in seen
    assert len(seen.splitlines()) <= 7


def test_the_memory_of_pid_1_is_closed(box):
    assert box.run("open('/proc/1/mem', 'r+b')").error.name in ("FileNotFoundError", "PermissionError")


def test_a_kernel_holds_no_descriptor_from_outside(box):
    held = bash(box, "for f in /proc/$PPID/fd/*; do readlink $f; done")
    assert "pipe:" in held
    own = ("/run/", "/dev/null", "/work/.cell_")
    assert not [line for line in held.splitlines() if line.startswith("/") and not line.startswith(own)]


@pytest.mark.parametrize("target", [0, -1])
def test_signalling_everything_harms_no_other_call(box, target):
    with box.session() as neighbour:
        neighbour.run("x = 1")
        everyone = f"""
import contextlib, os, signal, time
print('began'); time.sleep(0.3)  # In a container, pid 1 has to pass that on first.
for number in signal.valid_signals():
    os.kill(1, number)
with contextlib.suppress(ProcessLookupError):
    os.kill({target}, 9)
"""
        result = box.run(everyone, timeout=5)
        assert (result.stdout, result.status in ("ok", "crashed")) == ("began\n", True)  # It may kill itself too.
        assert neighbour.run("print(x)").stdout == box.run("print(1)").stdout == "1\n"
