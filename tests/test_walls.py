"""The walls that kernelexec builds itself inside bubblewrap's, for a sandbox's first kernel and for its later ones."""

import os
from pathlib import Path

import psutil
import pytest
from support import role_of

import kernelexec

WRITABLE = {"/work", "/tmp", "/home/user", "/dev/shm", "/run", "/proc", "/dev/pts"}
DEVICES = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")}
READ_ONLY = {"/", "/usr", "/etc", "/opt/kernelexec/kernelexec_guest", "/opt/packages", "/proc/1"}
NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")


def status_of(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def namespaces_of(process):
    return {os.readlink(f"/proc/{process.pid}/ns/{name}") for name in NAMESPACES}


@pytest.fixture(scope="module", params=[True, False], ids=["cgroups", "no cgroups"])
def two_sessions(request):
    """Their processes by role. Each has a first kernel and a later one."""
    before = set(psutil.Process().children())
    with kernelexec.Interpreter(spares=0, cgroups=request.param) as box, box.session() as one, box.session() as other:
        for session in (one, other):
            session.run("1")
            session.run("1", language="r")
        tree = [child for top in set(psutil.Process().children()) - before for child in top.children(recursive=True)]
        yield {role: [each for each in tree if role_of(each) == role] for role in ("launcher", "pid 1", "kernel")}


def test_no_process_in_a_sandbox_has_a_capability_or_lacks_the_filter(two_sessions):
    processes = two_sessions["pid 1"] + two_sessions["kernel"]
    assert len(processes) == 6
    for status in map(status_of, processes):
        assert {int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_each_sandbox_has_every_namespace_to_itself(two_sessions):
    one, other = map(namespaces_of, two_sessions["pid 1"])
    (outer,) = map(namespaces_of, two_sessions["launcher"])
    assert not (one & other or one & outer or other & outer)
    assert sorted(namespaces_of(kernel) == one for kernel in two_sessions["kernel"]) == [False, False, True, True]
    assert all(namespaces_of(kernel) in (one, other) for kernel in two_sessions["kernel"])


def test_a_sandbox_has_these_mounts_and_no_others(box):
    mounts = [line.split()[4:6] for line in box.run("cat /proc/self/mountinfo", language="bash").stdout.splitlines()]
    flags = {target: set(options.split(",")) for target, options in mounts}
    assert sorted(target for target, _ in mounts) == sorted(WRITABLE | DEVICES | READ_ONLY)
    assert {target for target in flags if "ro" in flags[target]} == READ_ONLY
    assert {target for target in flags if "nodev" not in flags[target]} == DEVICES | {"/dev/pts"}
    assert all("nosuid" in each for each in flags.values())


def test_a_sandbox_can_have_no_user_namespace_and_has_terminals_of_its_own(box):
    code = "import os; print(open('/proc/sys/user/max_user_namespaces').read(), os.ttyname(os.openpty()[1]), sep='')"
    with box.session() as neighbour:
        assert neighbour.run(code).stdout == box.run(code).stdout == "0\n/dev/pts/0\n"


def test_pid_1_holds_only_its_lifeline(two_sessions):
    for process in two_sessions["pid 1"]:
        assert len({os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}) == 1
