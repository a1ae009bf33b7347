"""All sandboxes together stay within `total_memory`, or within what the host's own cgroup leaves."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support import engine_is_there, eventually, serving

import kernelexec
from kernelexec.sandbox.limits import hierarchy
from kernelexec.sandbox.limits.budget import MemoryBudget
from kernelexec.server.file_store import FileStore

MIB = 2**20
HEADERS = {"Authorization": "Bearer t", "Content-Type": "application/json"}
# Each takes 300 MiB, a piece at a time.
TAKES = {
    "heap": "import time; held = []\nfor _ in range(30): held.append(b'x' * 10 * 2**20); time.sleep(0.005)",
    "file": "held = open('f', 'wb')\nfor _ in range(300): held.write(bytes(2**20))",
}
TRUE_CAUSE = "The memory that all sandboxes share ran out"
pytestmark = pytest.mark.alone


def fill(box, code, count=6):
    """Try to open sessions that each run `code`. Return what became of each, once all have been tried."""
    sessions, outcomes = [], []
    for _ in range(count):
        try:
            session = box.session(max_attachments=0)
            result = session.run(code)
        except kernelexec.CapacityError as error:
            outcomes.append("refused" if "total_memory" in str(error) else str(error))
            continue
        outcomes.append(
            "stopped" if (result.status, TRUE_CAUSE in result.output) == ("out_of_memory", True) else result.status
        )
        sessions.append((session, result.status))
    assert {session.run("held is not None").output for session, status in sessions if status == "ok"} == {"True\n"}, (
        outcomes
    )
    return outcomes


@pytest.mark.parametrize(
    ("way", "kind"),
    [("cgroup", "heap"), ("cgroup", "file"), ("watchdog", "heap"), ("watchdog", "file"), ("docker", "file")],
)
def test_the_cell_that_grows_past_the_total_is_the_one_to_die_and_is_told_why(box, kind, way):
    if way == "docker" and not engine_is_there(way):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    options = {"runtime": "docker"} if way == "docker" else {"runtime": "bubblewrap", "cgroups": way == "cgroup"}
    with kernelexec.Interpreter(total_memory="900MiB", spares=0, **options) as limited:
        outcomes = fill(limited, TAKES[kind])
    assert outcomes[:3] == ["ok", "ok", "stopped"] and set(outcomes[3:]) <= {"stopped", "refused"}


def test_under_pressure_spares_go_new_work_is_refused_and_a_session_can_still_clean_up(box):
    with kernelexec.Interpreter(total_memory="400MiB", language="bash", max_attachments=0) as limited:
        limited.warm()
        session = limited.session()
        assert TRUE_CAUSE in session.run("head -c 900M /dev/zero > f").output
        for refused in (lambda: limited.run("echo"), lambda: session.upload({"more": bytes(50 * 2**20)})):
            with pytest.raises(kernelexec.CapacityError, match="total_memory"):
                refused()
        assert len(limited.aio.keeper.backend._budget._accounts) == 1
        assert session.run("rm f").status == "ok"
        assert limited.run("echo again").output == "again\n"


def test_a_background_job_that_grows_is_stopped_and_an_idle_session_is_not(box):
    with kernelexec.Interpreter(total_memory="700MiB", cgroups=False, spares=0) as limited:
        large, growing = limited.session(), limited.session(language="bash")
        large.run(TAKES["heap"])
        growing.run("(while :; do head -c 4M /dev/zero >> /tmp/f; sleep 0.02; done) &")
        time.sleep(4)
        assert TRUE_CAUSE in growing.run("rm /tmp/f").output
        assert large.run("len(held)").output == "30\n"


def test_many_short_cells_cannot_creep_past_the_total(box):
    with kernelexec.Interpreter(total_memory="400MiB", cgroups=False, spares=0) as limited:
        idle, creeping = limited.session(), limited.session()
        idle.run("held = b'x' * 50 * 2**20")
        creeping.run("held = []")
        outputs = (creeping.run("held.append(b'x' * 2 * 2**20)").output for _ in range(175))
        assert any(TRUE_CAUSE in output for output in outputs)
        assert idle.run("len(held) > 0").output == "True\n"


def test_uploads_at_once_do_not_all_count_on_the_same_room(box):
    data = bytes(150 * 2**20)
    with (
        kernelexec.Interpreter(total_memory="500MiB", spares=0, language="bash") as limited,
        ThreadPoolExecutor(6) as pool,
    ):
        sessions = [limited.session(files={"f": data}) for _ in range(6)]
        failures = [opening.exception() for opening in [pool.submit(session.open) for session in sessions]]
    assert sorted(type(failure).__name__ for failure in failures) == ["CapacityError"] * 4 + ["NoneType"] * 2


def test_with_parking_idle_sessions_make_way(box, tmp_path):
    with kernelexec.Interpreter(total_memory="900MiB", state_dir=tmp_path) as limited:
        assert fill(limited, TAKES["file"], 4) == ["ok"] * 4
        for session_id in limited.sessions():
            limited.attach(session_id).close()


@contextlib.contextmanager
def cgroup_of(size):
    place = hierarchy.places_of("self").get("memory")
    if hierarchy.is_v2() or not place or not os.access(place, os.W_OK):
        pytest.skip("needs a writable cgroup of v1; .ci/systemd tries v2")
    folder = place / f"test-{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(size))
        yield folder
    finally:
        eventually(
            lambda: subprocess.run(["find", folder, "-type", "d", "-delete"], capture_output=True).returncode == 0
        )


def within(cgroup):
    """The start of a command that runs there."""
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]


@pytest.mark.parametrize(("kind", "cgroups"), [("heap", "true"), ("file", "false")])
def test_by_default_the_host_survives_in_a_small_cgroup(box, kind, cgroups):
    with cgroup_of(1200 * 2**20) as folder:
        command = [*within(folder), sys.executable, __file__, kind]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"KERNELEXEC_CGROUPS": cgroups})
    assert done.returncode == 0, done.stderr


@contextlib.contextmanager
def small_server(*words):
    with (
        cgroup_of(900 * MIB) as folder,
        serving(*words, token="t", wrapper=within(folder)) as server,
        kernelexec.connect(server.url, token="t", language="bash") as remote,
        httpx.Client(base_url=server.url, headers=HEADERS, timeout=60) as api,
    ):
        yield psutil.Process(server.process.pid), remote, api


@pytest.mark.parametrize(("size", "count"), [(40 * MIB, 8), (4 * MIB, 80)])
def test_a_server_refuses_the_uploads_that_it_has_no_memory_for_and_keeps_its_sessions(box, size, count):
    files = {"in": bytes(size)}

    def call(_=None):
        try:
            return remote.run("wc -c < in", files=files).stdout
        except kernelexec.CapacityError as error:
            return "refused" if "no memory for this" in str(error) else error

    with small_server() as (server, remote, _), remote.session() as session:
        session.run("x=42")
        at_rest = server.memory_info().rss
        with ThreadPoolExecutor(count) as pool:
            assert set(pool.map(call, range(count))) <= {f"{size}\n", "refused"}
        assert eventually(lambda: server.memory_info().rss < at_rest + 100 * MIB)
        assert [call() for _ in range(3)] == [f"{size}\n"] * 3
        assert session.run("echo $x").stdout == "42\n"


def wide_call(size):
    """For its one emoji, Python would keep each character in four bytes."""
    call = {"code": "1", "language": "bash", "stdin": "\N{SNAKE}" + "x" * size}
    return json.dumps(call, ensure_ascii=False).encode()


def call_with_file(size):
    return json.dumps({"code": "", "language": "bash", "files": {"in": "AAAA" * (size // 3)}}).encode()


def status_by_urllib(api, path, body):
    """It sends the whole body before it reads, and asks for the connection to be closed."""
    request = urllib.request.Request(str(api.base_url.join(path)), body, dict(api.headers))
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.status


def test_a_body_that_would_swell_past_the_memory_is_refused_in_each_protocols_way(box):
    with small_server("--no-park") as (_, remote, api), remote.session(language="python") as session:
        session.run("held = b'x' * 400 * 2**20").raise_for_status()
        refusal = api.post("/v1/run", content=wide_call(45 * MIB))
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        assert refusal.json()["error"]["type"] == "CapacityError"
        assert api.post("/run_code", content=wide_call(45 * MIB)).status_code == 504
        assert api.post("/v1/run", content=(bytes(MIB) for _ in range(150))).status_code == 429
        assert status_by_urllib(api, "/v1/run", call_with_file(90 * MIB)) == 429
        assert status_by_urllib(api, "/v1/run", call_with_file(160 * MIB)) == 413, "it could never fit"
        assert session.run("len(held) >> 20").output == "400\n"


def test_an_idle_session_is_parked_to_make_room_for_a_request(box, tmp_path):
    with small_server("--state-dir", tmp_path) as (_, remote, api), remote.session(language="python") as session:
        session.run("held = b'x' * 300 * 2**20").raise_for_status()
        assert api.post("/v1/run", content=call_with_file(75 * MIB)).status_code == 200
        assert eventually(lambda: api.get("/metrics").text.count("kernelexec_sessions 0.0"))


def test_a_slow_upload_does_not_keep_others_out(box):
    with small_server() as (_, _, api), socket.create_connection((api.base_url.host, api.base_url.port)) as slow:
        head = b"POST /v1/run HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer t\r\nContent-Length: %d\r\n\r\n" % (
            115 * MIB
        )
        slow.sendall(head + bytes(20 * MIB))
        assert api.post("/v1/run", content=call_with_file(40 * MIB)).status_code == 200


@pytest.mark.parametrize(("megabytes", "count"), [(150, 8), (8, 90)])
def test_a_server_refuses_the_downloads_that_it_has_no_memory_for_and_keeps_the_file(box, megabytes, count):
    with small_server() as (_, remote, api), remote.session(max_attachment_bytes="1MiB") as session:
        session.run(f"head -c {megabytes}M /dev/zero > f; head -c 100M /dev/zero > other")
        with contextlib.ExitStack() as unread:
            path = f"/v1/sessions/{session.id}/files/f"
            statuses = [unread.enter_context(api.stream("GET", path)).status_code for _ in range(count)]
        assert (statuses[0], set(statuses)) == (200, {200, 429})
        assert eventually(lambda: api.get(path).content == bytes(megabytes * MIB))


def test_a_server_refuses_the_files_of_mcp_that_it_has_no_memory_for_and_keeps_them(monkeypatch):
    store = FileStore(seconds=60)
    result_id = store.keep([kernelexec.Attachment("large", "text/plain", bytes(MIB))])
    with monkeypatch.context() as short:
        short.setattr(hierarchy, "available_memory", lambda: 0)
        with pytest.raises(kernelexec.CapacityError, match="no memory"):
            store.get(result_id, "large")
        assert json.loads(store.get(result_id, "").data) == {"files": {"large": MIB}}
    assert store.get(result_id, "large").data == bytes(MIB)


def test_copies_that_begin_together_are_not_given_the_same_room(monkeypatch):
    left = 1000 * MIB

    async def copy(budget):
        nonlocal left
        async with budget.copying_out(400 * MIB) as room:
            await asyncio.sleep(0.01)
            left -= min(room, 400 * MIB)
        return room >= 400 * MIB

    async def copy_four():
        budget = MemoryBudget(None)
        return await asyncio.gather(*(copy(budget) for _ in range(4)))

    monkeypatch.setattr(hierarchy, "available_memory", lambda: left)
    assert (asyncio.run(copy_four()), left > 0) == ([True, True, False, False], True)


if __name__ == "__main__":
    with kernelexec.Interpreter(runtime="bubblewrap") as default:
        assert default.offer().settings.total_memory < 1200 * 2**20
        found = fill(default, TAKES[sys.argv[1]])
    print(json.dumps(found))
    assert found[:2] == ["ok", "ok"] and found[-1] != "ok" and set(found) <= {"ok", "stopped", "refused"}, found
