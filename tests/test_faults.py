"""Faults on the host's side. Each gives a result or a clear error, leaves nothing behind, and the next call works."""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT, engine_is_there, eventually, processes_with, role_of

import kernelexec
from kernelexec.config import load_settings

HOST = """
import kernelexec, sys
box = kernelexec.Interpreter(runtime=sys.argv[1])
print("starting", flush=True)
box.run("echo running; setsid sleep 63.25 & sleep 63.25", language="bash", on_output=lambda text: print(text, flush=True))
"""


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != "zombie"

    return list(filter(is_alive, processes))


def cgroups_of(pid):
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if f"kernelexec-{pid}-" in folder]


def own_mounts():
    """Less those of the engines, for other tests' containers."""
    lines = Path("/proc/mounts").read_text().splitlines()
    return [line for line in lines if not any(word in line for word in ("/engines.", "docker", "containers", "netns"))]


@pytest.mark.alone
def test_a_container_that_is_made_after_its_host_has_gone_is_removed(tmp_path):
    if not engine_is_there("docker"):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    from kernelexec.sandbox.containers.engine import OWNER_LABEL, Engine, find_engine

    engine, owner = find_engine("docker"), os.urandom(8).hex()
    with kernelexec.Interpreter(runtime="docker", spares=0) as contained:
        contained.run("")
    image = engine.api.images("localhost/kernelexec", quiet=True)[0]

    def make_one():
        engine.api.create_container(image, ["true"], labels={OWNER_LABEL: owner})

    def left():
        return engine.api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"})

    make_one()
    (tmp_path / "0").mkdir()
    with subprocess.Popen([sys.executable, "-m", Engine.__module__, engine.address, owner, tmp_path]):
        assert eventually(lambda: not left(), 30)
        make_one()
    assert not left()


def containers_under(folder):
    """Those whose host had `folder` for its temporary files. Other tests' interpreters make spares at any time."""
    from kernelexec.sandbox.containers.engine import find_engine

    with find_engine("docker").api as api:
        listed = api.containers(all=True)
    return [each for each in listed if any(Path(mount["Source"]).is_relative_to(folder) for mount in each["Mounts"])]


@pytest.mark.parametrize("runtime", ["bubblewrap", pytest.param("docker", marks=pytest.mark.alone)])
@pytest.mark.parametrize("delay", [0.01, 0.03, 0.06, 0.15, 0.3, 0.5, None])
def test_nothing_is_left_when_the_host_is_killed(box, tmp_path, runtime, delay):
    if runtime == "docker":
        if not engine_is_there("docker"):
            pytest.skip("no docker engine answers here; .ci/run starts one")
        with kernelexec.Interpreter(runtime="docker", spares=0) as contained:
            contained.run("")
    mounts = own_mounts()
    with subprocess.Popen(
        [sys.executable, "-c", HOST, runtime],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as host:
        host.stdout.readline()
        time.sleep(delay) if delay else host.stdout.readline()
        host.send_signal(signal.SIGSTOP)
        tree = psutil.Process(host.pid).children(recursive=True)
        containers = containers_under(tmp_path) if runtime == "docker" and not delay else None
        host.kill()
    assert containers != [], "the running cell's container was not recognised"
    assert eventually(lambda: not alive(tree) and not processes_with("63.25"), 30)
    assert eventually(lambda: not cgroups_of(host.pid))
    assert eventually(lambda: not list(tmp_path.iterdir()))
    if runtime == "docker":
        assert eventually(lambda: not containers_under(tmp_path))
    else:
        assert own_mounts() == mounts


@contextlib.contextmanager
def own_box(**settings):
    """An interpreter, and a function that lists its processes."""
    others = set(psutil.Process().children())
    with kernelexec.Interpreter(runtime="bubblewrap", **settings) as box:
        box.warm()
        tops = set(psutil.Process().children()) - others
        yield box, lambda: [child for top in alive(tops) for child in top.children(recursive=True)]
    assert set(psutil.Process().children()) <= others


def kill_each(processes, *roles):
    """Return how many had one of the roles. With none given, all are killed."""
    victims = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            victims += [process] if not roles or role_of(process) in roles else []
    for process in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(victims)


@pytest.mark.parametrize("roles", [["launcher"], ["template"], ["template", "kernel"], ["pid 1"], []], ids=str)
def test_the_next_call_works_after_parts_are_killed(roles):
    with own_box() as (box, processes):
        assert kill_each(processes(), *roles)
        assert [box.run("print(1)").stdout for _ in range(4)] == ["1\n"] * 4


def kill_and_hold_back(process, until_closed):
    """A tracer can stop a killed process short of its end, as a loaded machine does for a moment."""
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    seize, detach, stop_at_exit = 0x4206, 17, 0x40
    if ptrace(seize, process.pid, 0, stop_at_exit):
        pytest.skip("needs ptrace")
    until_closed.callback(ptrace, detach, process.pid, 0, 0)
    process.kill()
    assert os.WIFSTOPPED(os.waitpid(process.pid, 0)[1])


@pytest.mark.parametrize("role", ["launcher", "pid 1"])
def test_a_spare_that_is_killed_and_has_yet_to_die_gets_no_cell(role):
    with own_box() as (box, processes), contextlib.ExitStack() as held:
        victims = [process for process in processes() if role_of(process) == role]
        for process in victims:
            kill_and_hold_back(process, until_closed=held)
        result = box.run("print(1); import time; time.sleep(0.3)", on_output=lambda _: held.close())
    assert victims
    assert (result.status, result.stdout) == ("ok", "1\n")


def test_a_session_outlives_its_template():
    with own_box() as (box, processes), box.session(language="bash") as session:
        session.run("x=42")
        assert kill_each(processes(), "template")
        stopped = session.run("echo go; sleep 60", on_output=lambda text: text == "go\n" and session.interrupt())
        assert (stopped.exit_code, session.run("echo $x").stdout) == (130, "42\n")
        assert session.run("kill -9 $PPID; sleep 60").status == "crashed"
        assert session.run("echo new").stdout == "new\n"


def test_a_running_cell_whose_sandbox_is_killed_is_a_crash_and_is_not_run_again():
    heard = []
    with own_box() as (box, processes):

        def kill_all(text):
            heard.append(text)
            for process in processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

        result = box.run("print('once'); import time; time.sleep(30)", on_output=kill_all)
    assert (result.status, heard.count("once\n")) == ("crashed", 1)


def test_a_forked_host_and_its_parent_both_work(box):
    code = """
import kernelexec, multiprocessing, os
box = kernelexec.Interpreter()
def work(n): return box.run(f"print({n})").stdout + kernelexec.run("print(0)").stdout
with box.session() as session:
    session.run("x = 5"); kernelexec.run("")
    with multiprocessing.get_context("fork").Pool(2) as pool: print(pool.map(work, [1, 2]), flush=True)
    if os.fork() == 0:
        try: session.run("x")
        except kernelexec.ClosedError: raise SystemExit
    print(os.wait()[1], session.run("x").output, end="")
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr) == ("['1\\n0\\n', '2\\n0\\n']\n0 5\n", "")


def test_a_session_outlives_the_thread_that_opened_it():
    with kernelexec.Interpreter() as box:
        session = box.session()
        thread = threading.Thread(target=session.run, args=("x = 1",))
        thread.start()
        thread.join()
        time.sleep(0.2)
        assert session.run("x").output == "1\n"


def test_closing_ends_what_is_running():
    with own_box() as (box, _), pytest.raises(kernelexec.ClosedError):
        box.run("echo go; sleep 30", language="bash", on_output=lambda _: box.close())


def test_a_dropped_interpreter_cleans_up():
    others = set(psutil.Process().children())
    assert kernelexec.Interpreter().session().run("print(1)").stdout == "1\n"
    assert eventually(lambda: gc.collect() >= 0 and set(psutil.Process().children()) <= others)


@pytest.mark.alone
def test_a_slow_on_output_does_not_put_off_the_deadline(box):
    def stall(_):
        if not checked:
            checked.append(eventually(lambda: not processes_with("64.25")))

    checked = []
    result = box.run("yes 64.25", language="bash", timeout=0.5, on_output=stall)
    assert (result.status, result.duration_ms < 750, checked) == ("timeout", True, [True])


def test_a_failing_on_output_kills_the_cell_and_is_raised(box):
    with pytest.raises(ZeroDivisionError):
        box.run("echo go; sleep 65.25", language="bash", on_output=lambda _: 1 / 0)
    assert eventually(lambda: not processes_with("65.25"))
    assert box.run("print(1)").stdout == "1\n"


@pytest.mark.parametrize("runtime", ["bubblewrap", "docker"])
def test_a_very_long_tmpdir_works_and_is_left_empty(tmp_path, monkeypatch, runtime):
    if runtime == "docker" and not engine_is_there("docker"):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    (folder := tmp_path / ("d" * 200) / ("e" * 200)).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with kernelexec.Interpreter(runtime=runtime) as box:
        assert box.run("print(1)").stdout == "1\n"
    assert not list(folder.iterdir())


def test_a_short_soak_finds_nothing(box):
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/soak.py", "--calls", "300"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def without_user_namespaces(*command):
    """Inside a user namespace that allows no more of them."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare from util-linux")
    script = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps -all "$@"'
    wrapper = ["unshare", "--map-user=1", "--map-group=1", "--keep-caps", "sh", "-c", script, "-"]
    cache = {"KERNELEXEC_CACHE_DIR": str(load_settings().cache_dir)}
    return subprocess.run(
        [*wrapper, sys.executable, "-m", "kernelexec", *command],
        capture_output=True,
        text=True,
        env=os.environ | cache,
    )


def test_blocked_namespaces_are_named_and_a_named_runtime_is_not_replaced(box):
    done = without_user_namespaces("doctor", "--runtime", "bubblewrap")
    assert (done.returncode, "user namespaces" in done.stdout) == (1, True), done.stdout + done.stderr


def test_auto_takes_an_engine_where_namespaces_are_blocked(box):
    if not engine_is_there("docker"):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    assert '"runtime": "docker"' in without_user_namespaces("run", "--json", "-c", "1").stdout
