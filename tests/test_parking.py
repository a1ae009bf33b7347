"""Sessions that are parked in `state_dir`, and come back after idling, a restart or a kill."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from mcp import Client
from support import eventually, processes_with, serving
from test_mcp import over_stdio

import kernelexec

SECRET = "a-long-secret-value"


@pytest.fixture
def parking(box, tmp_path):
    def make(**settings):
        return kernelexec.Interpreter(**{"state_dir": tmp_path / "state", "idle_timeout": 0.2, "spares": 0} | settings)

    return make


def is_parked(box, session):
    return any(info == session.id and info.is_parked for info in box.sessions())


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_idle_session_frees_its_sandbox_and_comes_back_whole(parking, tmp_path):
    with parking(max_sessions=1) as box:
        session = box.session(env={"KEY": SECRET}, tools={"double": lambda n: 2 * n}, memory="512MiB")
        session.run("import os; x = [os.environ['KEY']]; print(x)")
        session.run("sleep 72.25 & (sleep 0.05; echo late) &", language="bash")
        assert eventually(lambda: is_parked(box, session)) and eventually(lambda: not processes_with("72.25"))
        assert SECRET.encode() not in stored_bytes(tmp_path)
        assert len(session.notebook()["cells"]) == 3 and is_parked(box, session)
        with box.session():
            pass  # There is room for it.
        session.note("A note")
        result = session.run("print(x == [os.environ['KEY']], double(n=2))")
        assert (result.stdout, result.state_lost) == ("late\nTrue 4\n", False)
        assert [item.name for item in result.lost] == ["sleep 72.25"]
        assert session.offer().settings.memory == 512 * 2**20
        assert eventually(lambda: is_parked(box, session))
        session.close()
        assert (box.sessions(), stored_bytes(tmp_path)) == ([], b"")
        assert [cell["cell_type"] for cell in session.notebook()["cells"][-2:]] == ["markdown", "code"]


def test_a_session_that_is_used_just_as_it_is_parked_loses_nothing(parking):
    choices = random.Random(1)
    with parking(idle_timeout=0.01, spares=1) as box, box.session(language="bash") as session:
        for count in range(1, 31):
            assert session.run("n=$((n + 1)); echo >> f; echo $n $(wc -l < f)").output == f"{count} {count}\n"
            time.sleep(choices.uniform(0, 0.06))
        assert len(session.notebook()["cells"]) == 30


def test_a_program_that_ends_parks_its_sessions_with_their_settings(parking, tmp_path):
    program = f"""import kernelexec
box = kernelexec.Interpreter(state_dir={str(tmp_path / "state")!r}, spares=0)
session = box.session(language="r", env={{"KEY": "one", "OTHER": "two"}}, files={{"a": "1"}})
session.run("x <- 3")
print(session.id)"""
    session_id = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.strip()
    with parking() as box:
        assert box.sessions() == [session_id]
        result = box.attach(session_id, env={"KEY": "again"}).run("cat(x, Sys.getenv('KEY'), dir())")
        assert (result.stdout, [item.name for item in result.lost]) == ("3 again a", ["$OTHER"])


def test_two_processes_take_turns_with_one_session(parking):
    with parking(idle_timeout=600) as first, parking(idle_timeout=600) as second:
        here = first.session(language="bash")
        there = second.attach(here.id)
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda session: session.run("n=$((n + 1)); echo $n"), [here, there] * 3))
        assert sorted(result.output for result in results) == [f"{n}\n" for n in range(1, 7)]
        there.close()
        with pytest.raises(kernelexec.ClosedError):
            here.run("echo")


def test_a_process_that_takes_a_session_over_keeps_it_and_can_read_and_stop_it(parking):
    with parking(idle_timeout=600) as first, parking(idle_timeout=600) as second, ThreadPoolExecutor() as pool:
        here = first.session(language="bash")
        there = second.attach(here.id)
        running = pool.submit(here.run, "sleep 75.25")
        assert eventually(lambda: processes_with("75.25"))
        there.interrupt()
        assert running.result().exit_code == 130
        assert [cell["source"] for cell in there.notebook()["cells"]] == ["sleep 75.25"]
        here.run("")
        there.run("sleep 76.25 &")
        time.sleep(0.5)
        assert processes_with("76.25")


def test_a_close_parks_every_session_whatever_the_pool_and_the_limits_say(parking):
    with ThreadPoolExecutor() as pool, parking(idle_timeout=600, concurrency=1, queue_size=0, language="bash") as box:
        idle, stuck = box.session(max_snapshot_bytes="2KiB"), box.session(language="python")
        idle.run("x=1")
        ids = idle.id, stuck.id
        pool.submit(
            stuck.run, "import signal, subprocess; signal.signal(2, signal.SIG_IGN); subprocess.run(['sleep', '77.25'])"
        )
        assert eventually(lambda: processes_with("77.25"))
    with parking() as box:
        box.attach(ids[0]).note("While it was parked")
    with parking(keep_for=0.001) as box:  # Which is not what these were promised.
        attached = box.attach(ids[0])
        assert attached.run("echo $x").output == "1\n"
        assert attached.notebook()["cells"][1]["source"] == "While it was parked"
        assert "was killed" in box.attach(ids[1]).run("1").output


def test_a_session_is_not_revived_in_another_workdir(parking, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with parking(workdir=tmp_path / "a") as box:
        session_id = box.session(language="bash").id
    with parking(workdir=tmp_path / "b") as box, pytest.raises(kernelexec.SnapshotError, match="another workdir"):
        box.attach(session_id).run("echo")


def test_a_parked_session_expires(parking, tmp_path):
    with parking(idle_timeout=0.05, keep_for=1) as box:
        session = box.session(language="bash")
        session.open()
        assert eventually(lambda: is_parked(box, session))
        assert eventually(lambda: not os.listdir(tmp_path / "state/sessions"))
        with pytest.raises(kernelexec.ClosedError, match="expired"):
            session.run("echo")


def test_a_session_that_does_not_fit_the_quota_stays_awake(parking):
    with parking(idle_timeout=0.05, max_parked_bytes="1MB") as box:
        large, small = box.session(language="bash"), box.session(language="bash")
        large.run("head -c 2M /dev/zero > f; sleep 73.25 &")
        assert eventually(lambda: is_parked(box, small))
        time.sleep(0.5)
        assert not is_parked(box, large) and processes_with("73.25")
    with parking(max_parked_bytes="1MB") as box:  # At the close, it went past the quota instead of being lost.
        with pytest.raises(kernelexec.CapacityError, match="max_parked_bytes"):
            box.session().open()
        assert box.attach(large.id).list_files() == {"f": 2 * 2**20}


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small file system")
def test_a_full_disk_keeps_the_session_alive_until_there_is_room(parking, tmp_path):
    disk = tmp_path / "state"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        (disk / "filler").write_bytes(bytes(2**20))
        with parking(idle_timeout=0.05) as box, box.session() as session:
            session.run("numbers = iter(n for n in range(3)); x = 1")
            time.sleep(0.7)
            assert session.run("next(numbers)").output == "0\n"
            (disk / "filler").unlink()
            assert eventually(lambda: is_parked(box, session))
            assert session.run("print(x)").stdout == "1\n"
    finally:
        subprocess.run(["umount", "-l", disk], check=True)


def test_a_session_with_a_workdir_is_parked_without_its_files(parking, tmp_path):
    (folder := tmp_path / "project").mkdir()
    with parking() as box, box.session(workdir=folder) as session:
        session.run("import atexit; atexit.register(open, 'ended', 'w'); log = open('log', 'w'); log.write('a')")
        assert eventually(lambda: is_parked(box, session))
        assert (os.listdir(folder), (folder / "log").read_text()) == (["log"], "a")
        session.run("log.write('b'); log.close()").raise_for_status()
        assert (folder / "log").read_text() == "ab"
        with pytest.raises(kernelexec.InputError, match="workdir"):
            session.fork()


def test_a_server_parks_on_sigterm_by_default_and_its_client_goes_on(box):
    with serving("--allow-internet", "--allow-package", "sqlparse", token="t") as server:
        remote = kernelexec.connect(server.url, token="t")
        session = remote.session(env={"KEY": SECRET}, memory="1GiB")
        session.run("import os; key = os.environ['KEY']")
        with kernelexec.connect(server.url, token="t") as leaving:
            left = leaving.session(language="bash", allow_internet=True, packages=["sqlparse"])
            left.run("x=5")
    with serving("--port", httpx.URL(server.url).port, "--memory", "512MiB", token="t"), remote:
        remote.attach(session.id).list_files()  # Which wakes it without the variable.
        assert session.run("key == os.environ['KEY']").output == "True\n"
        assert session.run("len(In)").lost == []
        attached = remote.attach(left.id)
        result = attached.run("echo $x $http_proxy")  # The operator no longer allows the network, or the package.
        assert (result.stdout, result.environment["packages"], result.lost[0].name) == (
            "5\n",
            [],
            "the package sqlparse",
        )
        assert remote.attach(session.id).offer().settings.memory == 512 * 2**20
        assert [cell["source"] for cell in attached.notebook()["cells"][1:]] == ["x=5", "echo $x $http_proxy"]


def test_a_server_that_is_killed_while_it_parks_never_gives_a_wrong_state(box, tmp_path):
    """Each cell changes a variable and a large file together. A session is at some cell, and says if not at its last."""
    step = "n=$((n + 1)); yes $n | head -c 20M > f; echo $n"
    look = "echo $n $(sort -u <(head -n 9 f) <(tail -n 9 f | head -n 8))"
    options = ("--state-dir", tmp_path, "--idle-timeout", 0.02, "--list-sessions", "--spares", 0, "--language", "bash")
    choices = random.Random(2)
    counts = {}
    for round_number in range(7):
        with serving(*options, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
            if not counts:
                opened = [remote.session(max_attachments=0) for _ in range(3)]
                counts = {session.id: int(session.run(step).stdout) for session in opened}
                assert eventually(lambda: all(info.is_parked for info in remote.sessions()))
            for session_id, last in counts.items():
                result = remote.attach(session_id).run(look)
                variable, in_file = map(int, result.stdout.split())
                assert variable == in_file <= last
                assert variable == last or (result.state_lost and "back at its last snapshot" in result.output)
            for session_id in counts:
                counts[session_id] = int(remote.attach(session_id).run(step).stdout)
            time.sleep(choices.uniform(0, 0.15) if round_number else 0)
            server.process.kill()


def test_a_session_that_was_never_parked_says_that_it_has_gone(box, tmp_path):
    with serving("--state-dir", tmp_path, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
        session_id = remote.session().id
        server.process.kill()
    with kernelexec.Interpreter(state_dir=tmp_path) as local:
        answer = kernelexec.agents.CodeTool(local.attach(session_id)).run({"code": "1"})
        assert answer.is_error and "before it was ever parked" in answer.texts[0]
        assert local.sessions() == []


def test_mcp_parks_on_sigterm_and_a_handle_works_after_a_restart(box, tmp_path):
    async def call(client, name="code_interpreter", **arguments):
        return (await client.call_tool(name, arguments)).content[0].text

    async def main():
        async with Client(over_stdio("--out", tmp_path)) as client:
            handle = await call(client, "start_session")
            await call(client, code="x = 6", session=handle)
            (server,) = [child for child in psutil.Process().children() if str(tmp_path) in child.cmdline()]
            server.send_signal(signal.SIGTERM)
            assert await asyncio.to_thread(eventually, lambda: not processes_with(str(tmp_path)))
        for expected in ("42\n", "294\n"):  # The second follows an end of input.
            async with Client(over_stdio("--out", tmp_path)) as client:
                assert await call(client, code="x *= 7; x", session=handle) == expected

    asyncio.run(main())
