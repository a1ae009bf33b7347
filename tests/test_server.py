"""What is particular to HTTP. tests/behaviour runs through the server too."""

import base64
import http.server
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import nbformat
import pytest
from support import cli, eventually, processes_with, serving, web_server

import kernelexec


def client_of(server, token=None):
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {token or server.token}"}, timeout=60)


@pytest.fixture
def api(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def strict(box):
    limits = [
        "--concurrency",
        2,
        "--queue-size",
        2,
        "--max-body",
        "100kB",
        "--no-park",
        "--idle-timeout",
        1,
        "--timeout",
        20,
        "--memory",
        "512MiB",
    ]
    offers = [
        "--allow-host",
        "a.test",
        "--allow-package",
        "sqlparse",
        "--env",
        "KEY=hunter2",
        "--tool",
        "textwrap:dedent",
    ]
    with serving(*limits, *offers, token=None) as server:
        server.token = re.search(r"Token: (\S+)", server.log.read_text())[1]
        with client_of(server) as client:
            yield client


def test_a_call_is_plain_json(api):
    body = {
        "code": "cat in.txt > out.txt; echo hi",
        "language": "bash",
        "files": {"in.txt": base64.b64encode(b"x").decode()},
    }
    result = api.post("/v1/run", json=body).json()
    assert (result["output"], result["details"]["exit_code"]) == ("hi\n", 0)
    assert result["attachments"] == [{"name": "out.txt", "mime_type": "text/plain", "data": "eA=="}]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_client_sends_large_files_whole_with_little_memory(server, is_streamed):
    files = {'"odd\\ é}': os.urandom(40_000_001), "empty": b"", "sub/small": b"12"}
    code = f"import zlib\nprint([zlib.crc32(open(name, 'rb').read()) for name in {list(files)!r}])"
    chunks = []
    with kernelexec.connect(server.url, token=server.token) as remote:
        remote.warm()
        tracemalloc.start()
        result = remote.run(code, files=files, on_output=chunks.append if is_streamed else None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert result.stdout == f"{list(map(zlib.crc32, files.values()))}\n"
    assert "".join(chunks) == (result.stdout if is_streamed else "")
    assert peak < 15_000_000


def test_a_sessions_small_files_go_in_few_requests(server, tmp_path):
    program = tmp_path / "program"
    program.write_text("echo ran")
    program.chmod(0o755)
    files = {f"d{n % 3}/é {n}": os.urandom(n) for n in range(300)} | {"large": bytes(2_000_000), "last": b""}
    with kernelexec.connect(server.url, token=server.token) as remote, remote.session(language="bash") as session:
        before = server.log.read_text().count("/files")
        session.upload({"program": program, **files})
        assert eventually(lambda: server.log.read_text().count("/files") - before == 3)
        assert session.run("./program").output == "ran\n"
        assert {name: session.download(name) for name in files} == files


def test_files_that_are_too_large_for_one_request_go_in_several(strict):
    token = strict.headers["Authorization"].removeprefix("Bearer ")
    files = {str(n): os.urandom(60_000) for n in range(12)}
    with kernelexec.connect(str(strict.base_url), token=token) as remote, remote.session(files=files) as session:
        assert session.list_files() == dict.fromkeys(files, 60_000)


def test_a_call_streams_as_server_sent_events(api):
    response = api.post("/v1/run", json={"code": "print(1)", "stream": True})
    events = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [(name, json.loads(data).get("text")) for name, data in events] == [
        ("output", "1\n"),
        ("result", None),
    ]


def test_it_binds_loopback_and_everything_but_health_wants_the_token(server):
    assert server.url.startswith("http://127.0.0.1:")
    with client_of(server, "wrong") as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        assert "takes no body" in stranger.request("GET", "/health", content=b"x").text
        assert {
            stranger.post(path).status_code for path in ("/v1/run", "/v1/sessions", "/mcp", "/metrics", "/openapi.json")
        } == {401}
    with (
        kernelexec.connect(server.url, token="wrong") as box,
        pytest.raises(kernelexec.RemoteError, match="token"),
    ):
        box.run("1")


@pytest.mark.parametrize(
    "asked",
    [
        {"mounts": {"/data": "/etc"}},
        {"image": "/etc/passwd"},
        {"runtime": "docker"},
        {"max_timeout": 9999},
        {"cgroups": False},
        {"timeout": 21},
        {"memory": "1GiB"},
        {"allow_internet": True},
        {"allow_hosts": ["b.test"]},
        {"packages": ["polars"]},
    ],
    ids=str,
)
def test_a_request_cannot_loosen_the_settings(strict, asked):
    assert strict.post("/v1/run", json={"code": "1", **asked}).status_code == 403
    assert strict.post("/v1/sessions", json=asked).status_code == 403


def test_a_request_can_tighten_them_and_use_what_is_offered(strict):
    code = "import os, sqlparse; print(await dedent(text=' a'), 'http_proxy' in os.environ, os.environ['A'])"
    asked = {
        "timeout": 10,
        "memory": "256MiB",
        "allow_hosts": [],
        "packages": ["sqlparse==0.5.1"],
        "env": {"A": "b"},
    }
    assert strict.post("/v1/run", json={"code": code, **asked}).json()["output"] == "a False b\n"
    assert "hunter2" not in strict.post("/v1/offer", json={}).text
    assert "20 seconds" in strict.get("/v1/tool", params={"provider": "openai"}).json()["description"]


def test_bad_input_gets_its_cause(strict):
    for body, says in (
        ({}, "code"),
        ({"code": "1", "language": "c"}, "bash"),
        ({"code": "1", "files": {"a": "/etc/passwd!"}}, "base64"),
    ):
        response = strict.post("/v1/run", json=body)
        assert (response.status_code, says in response.json()["error"]["message"]) == (422, True)
    assert strict.post("/v1/run", content=b"{", headers={"Content-Type": "application/json"}).status_code == 422
    assert strict.post("/v1/run", json={"code": "#" * 200_000}).status_code == 413
    assert (
        strict.post(
            "/v1/run", content=iter([b" " * 60_000] * 2), headers={"Content-Type": "application/json"}
        ).status_code
        == 413
    )


def test_ten_times_the_capacity_gives_only_right_results_and_429s(strict):
    with ThreadPoolExecutor(40) as pool:
        responses = list(
            pool.map(
                lambda n: strict.post("/v1/run", json={"code": f"import time; time.sleep(0.3); print({n})"}),
                range(40),
            )
        )
    assert {response.status_code for response in responses} == {200, 429}
    for n, response in enumerate(responses):
        assert response.json()["output"] == f"{n}\n" if response.is_success else response.headers["Retry-After"] == "1"


def test_an_idle_session_expires_and_says_so_and_a_busy_one_does_not(strict):
    path = f"/v1/sessions/{strict.post('/v1/sessions').json()['id']}"
    assert strict.post(f"{path}/run", json={"code": "import time; time.sleep(1.5)"}).json()["details"]["status"] == "ok"
    time.sleep(1.5)
    gone = strict.post(f"{path}/run", json={"code": "1"})
    assert (gone.status_code, "expired" in gone.text) == (410, True)
    assert strict.get("/v1/sessions/guess/files").status_code == 404


def test_a_download_is_never_a_page_and_a_notebook_is_valid(api):
    path = f"/v1/sessions/{api.post('/v1/sessions').json()['id']}"
    api.post(f"{path}/run", json={"code": "open('a\"\\r\\n.html', 'w').write('<script>')"})
    headers = api.get(f"{path}/files/a%22%0D%0A.html").headers
    assert (headers["content-type"], headers["x-content-type-options"]) == (
        "application/octet-stream",
        "nosniff",
    )
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%0D%0A.html"
    assert api.get(f"{path}/files/%2E%2E/%2E%2E/etc/passwd").status_code == 422
    nbformat.validate(nbformat.from_dict(api.get(f"{path}/notebook").json()))
    assert api.delete(path).status_code == 204
    assert 'kernelexec_cells_total{language="python",status="ok"}' in api.get("/metrics").text


@pytest.mark.parametrize(("stream", "start"), [(False, ""), (True, ""), (True, "echo first; ")])
def test_a_client_that_disconnects_cancels_its_cell(server, stream, start):
    body = json.dumps({"code": f"{start}sleep 68.25", "language": "bash", "stream": stream})
    head = f"POST /v1/run HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.token}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert eventually(lambda: processes_with("68.25"))
    assert eventually(lambda: not processes_with("68.25"))


def test_sigterm_lets_running_cells_finish(box):
    with serving(token="t") as server, kernelexec.connect(server.url, token="t") as remote:
        result = remote.run(
            "echo go; sleep 1; echo done",
            language="bash",
            on_output=lambda text: "go" in text and server.process.terminate(),
        )
        assert (result.stdout, server.process.wait(30)) == ("go\ndone\n", 0)


@pytest.mark.parametrize("fronts", [0, 1])
def test_a_second_ctrl_c_cancels_the_cells_and_still_parks_the_sessions(box, tmp_path, fronts):
    with serving("--fronts", fronts, "--state-dir", tmp_path, token="t") as server, ThreadPoolExecutor() as pool:
        assert not fronts or eventually(lambda: "Fronts now" in server.log.read_text(), 60)
        with kernelexec.connect(server.url, token="t") as remote:
            session = remote.session()
            session.run("x = 7")
            cells = [pool.submit(target.run, f"!sleep 81.{n}5") for n, target in enumerate((remote, session))]
            assert eventually(lambda: processes_with("81.05") and processes_with("81.15"))
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.5)
            assert not any(cell.done() for cell in cells)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 130
            assert {type(cell.exception()) for cell in cells} == {kernelexec.RemoteError}
        assert not re.search("WARNING|ERROR|Traceback", server.log.read_text())
    with serving("--state-dir", tmp_path, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
        assert remote.attach(session.id).run("x").output == "7\n"


def test_a_third_ctrl_c_does_not_wait_for_a_slow_parking(box, tmp_path):
    with serving("--state-dir", tmp_path, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
        remote.session().run("import os\nclass Slow:\n    __reduce__ = lambda _: os.system('sleep 82.25')\nx = Slow()")
        for _ in range(3):
            assert server.process.poll() is None
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.7)
        assert server.process.wait(5) == -signal.SIGINT
        assert eventually(lambda: not processes_with("82.25"))


def test_a_program_that_never_closes_its_client_ends_quietly(server):
    program = (
        f"import kernelexec; box = kernelexec.connect({server.url!r}, token={server.token!r}); "
        "print(box.run('6 * 7').output, end='')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("42\n", "")


def test_the_client_never_sends_a_cell_twice():
    seen = []

    class Drops(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.rfile.read(int(self.headers["Content-Length"])))

    with web_server(Drops) as port, kernelexec.connect(f"http://127.0.0.1:{port}", token="t") as box:
        with pytest.raises(kernelexec.RemoteError, match="not sent again"):
            box.run("1")
        with pytest.raises(kernelexec.InputError, match="--tool"):
            box.run("1", tools={"f": lambda: 1})
    assert len(seen) == 1


def test_a_session_on_an_older_server_is_refused_with_the_reason():
    deleted = []

    class Older(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201)
            self.end_headers()
            self.wfile.write(b'{"id": "a", "idle_timeout": 1800}')

        def do_DELETE(self):
            deleted.append(self.path)
            self.send_response(204)
            self.end_headers()

    with web_server(Older) as port, kernelexec.connect(f"http://127.0.0.1:{port}", token="t") as box:
        session = box.session()
        with pytest.raises(kernelexec.RemoteError, match="older than this one"):
            session.run("1")
    assert deleted == ["/v1/sessions/a"]


def test_files_go_one_by_one_if_a_proxy_refuses_them_together():
    stored = {}

    class Proxy(http.server.BaseHTTPRequestHandler):
        def answer(self, status, content=b""):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)
            return body

        def do_POST(self):
            if self.path == "/v1/sessions":
                self.answer(201, b'{"id": "a", "files": []}')
            else:
                self.answer(413, b"<h1>Too large</h1>")

        def do_PUT(self):
            stored[self.path.rpartition("/")[2]] = self.answer(204)

        def do_DELETE(self):
            self.answer(204)

    files = {"a": b"1", "b": b"2"}
    with web_server(Proxy) as port, kernelexec.connect(f"http://127.0.0.1:{port}", token="t") as box:
        box.session().upload(files)
    assert stored == files


def test_the_cli_takes_a_url(server):
    done = cli(
        "run",
        "--url",
        server.url,
        "--timeout",
        "9",
        "--env",
        "A=3",
        "-c",
        "import os; exit(int(os.environ['A']))",
        env=os.environ | {"KERNELEXEC_TOKEN": server.token},
    )
    assert done.returncode == 3, done.stderr


def test_schemathesis_finds_nothing(box, tmp_path):
    with serving("--max-sessions", 20, "--idle-timeout", 2, token="t") as server:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "-H",
            "Authorization: Bearer t",
            "--seed",
            "1",
            "-n",
            "15",
        ]
        # A schema cannot say which sizes, names and languages are allowed, so valid JSON may well be refused.
        done = subprocess.run(
            [*command, "--exclude-checks", "positive_data_acceptance"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr
        assert "Traceback" not in server.log.read_text()


def test_a_clients_notebook_leaves_out_the_servers_variables(strict, tmp_path):
    with kernelexec.connect(str(strict.base_url), token=strict.headers["Authorization"].split()[1]) as box:
        assert "hunter2" not in str(box.run("1").secrets)
        assert "hunter2" not in box.run("import os; os.environ['KEY']").save_notebook(tmp_path / "n.ipynb").read_text()
