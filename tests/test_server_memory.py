"""A server with little memory refuses the requests and downloads that do not fit, and lives on."""

import contextlib
import functools
import json
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from small_cgroups import cgroup_of, within
from support import eventually, serving

import kernelexec
from kernelexec.common import host_memory
from kernelexec.server.file_store import FileStore

MIB = 2**20
HEADERS = {"Authorization": "Bearer t", "Content-Type": "application/json"}
pytestmark = pytest.mark.alone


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
        # The other file takes up memory, so that the server runs short sooner.
        session.run(f"head -c {megabytes}M /dev/zero > f; head -c 100M /dev/zero > other")
        with contextlib.ExitStack() as unread:
            path = f"/v1/sessions/{session.id}/files/f"
            statuses = [unread.enter_context(api.stream("GET", path)).status_code for _ in range(count)]
        assert (statuses[0], set(statuses)) == (200, {200, 429})
        assert eventually(lambda: api.get(path).content == bytes(megabytes * MIB))


PICTURE = "display({'image/png': base64.b64encode(os.urandom(3_750_000)).decode()}, raw=True)"  # 5 MB.


def session_with_220_megabytes(api):
    path = "/v1/sessions/" + api.post("/v1/sessions").json()["id"]
    for code in ["import base64, os", *[PICTURE] * 44]:
        assert b'"status":"ok"' in api.post(f"{path}/run", json={"code": code}).content
    return path


def fetch_slowly(api, path):
    """Its status, and its size in tens of megabytes."""
    with api.stream("GET", path) as answer:
        time.sleep(1)
        return answer.status_code, sum(map(len, answer.iter_bytes())) // 10**7


def test_large_notebooks_are_fetched_by_many_and_parked_and_revived_on_a_small_server(box, tmp_path):
    with small_server("--state-dir", tmp_path) as (server, remote, api), ThreadPoolExecutor(6) as pool:
        path = session_with_220_megabytes(api)
        fetch = functools.partial(fetch_slowly, api)
        paths = [f"{path}/notebook", f"{path}/history"] * 3
        assert set(pool.map(fetch, paths)) == {(200, 22)}

        others = [session_with_220_megabytes(api) for _ in range(2)]
        assert "kernelexec_sessions 3.0" not in api.get("/metrics").text, "the first has had to be parked"
        assert eventually(lambda: fetch(paths[0]) == (200, 22), 60)
        assert api.post(f"{path}/run", json={"code": "os.sep"}).json()["output"] == "'/'\n"
        assert len(remote.attach(path.rpartition("/")[2]).notebook()["cells"]) == 46

        for each in [*others, path]:
            api.delete(each).raise_for_status()
        assert eventually(lambda: server.memory_info().rss < 200 * MIB), "closed sessions give their memory back"


@contextlib.contextmanager
def no_memory(monkeypatch):
    with monkeypatch.context() as short:
        short.setattr(host_memory, "available_memory", lambda: 0)
        short.setattr("kernelexec.common.headroom._PATIENCE_SECONDS", 0)
        yield


def test_a_parked_session_that_is_closed_with_no_memory_left_keeps_its_notebook(tmp_path, monkeypatch):
    with kernelexec.Interpreter(state_dir=tmp_path) as first:
        session = first.session()
        session.run(f"import base64, os; {PICTURE}")
        session_id = session.id
    with kernelexec.Interpreter(state_dir=tmp_path) as second:
        session = second.attach(session_id)
        with no_memory(monkeypatch):
            session.close()
            with pytest.raises(kernelexec.CapacityError, match="no memory"):
                session.notebook()
        assert (second.sessions(), len(session.notebook()["cells"])) == ([], 1)


def test_a_client_with_no_memory_left_neither_shortens_nor_loses_a_notebook(server, monkeypatch):
    with kernelexec.connect(server.url, token=server.token) as first, first.session() as session:
        session.run("import base64, os")
        with kernelexec.connect(server.url, token=server.token) as second:
            same = second.attach(session.id)
            same.run(PICTURE)
            with no_memory(monkeypatch):
                with pytest.raises(kernelexec.CapacityError, match="no memory"):
                    session.notebook()
                same.close()
            assert len(session.notebook()["cells"]) == 2


def test_a_server_refuses_the_files_of_mcp_that_it_has_no_memory_for_and_keeps_them(monkeypatch):
    store = FileStore(seconds=60)
    result_id = store.keep([kernelexec.Attachment("large", "text/plain", bytes(MIB))])
    with no_memory(monkeypatch):
        with pytest.raises(kernelexec.CapacityError, match="no memory"):
            store.get(result_id, "large")
        assert json.loads(store.get(result_id, "").data) == {"files": {"large": MIB}}
    assert store.get(result_id, "large").data == bytes(MIB)
