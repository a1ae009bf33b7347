"""A server whose calls are answered by fronts is like any other."""

import base64
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import eventually, processes_with, serving

import kernelexec
from kernelexec.server.fronts.heads import NotACallError, size_of_call

TAKEN_OVER = "Fronts now take the calls"


def fronts_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "cli.front" in " ".join(child.cmdline()) else []
    return found


@contextlib.contextmanager
def serving_with_fronts(*words, count=2):
    with serving("--fronts", count, *words, token="t") as server:
        assert eventually(lambda: TAKEN_OVER in server.log.read_text(), 60)
        yield server


@pytest.fixture(scope="module")
def wide(box, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    tenants.write_text('[small]\ntoken = "s"\nconcurrency = 1\nqueue_size = 1\n')
    with serving_with_fronts("--tenants", tenants, "--tool", "os:getpid", "--max-body", "20MB") as server:
        yield server


def post(server, path, token="t", **body):
    return httpx.post(server.url + path, json=body, headers={"Authorization": f"Bearer {token}"}, timeout=60)


def request(line, body="", token="t"):
    head = f"{line} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def call(code, **options):
    return request("POST /v1/run", json.dumps({"code": code}), **options)


class Wire:
    """One connection, byte by byte."""

    def __init__(self, url):
        self.socket = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")

    def answer(self):
        self.head = b"".join(itertools.takewhile(bytes.strip, self.file))
        return json.loads(self.file.read(int(re.search(rb"content-length: (\d+)", self.head)[1])))

    def ask(self, data):
        self.socket.sendall(data)
        return self.answer()

    def is_held_by(self, process):
        ours = self.socket.getsockname()
        return any(held.raddr == ours for held in psutil.Process(process.pid).net_connections())

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture
def wire(wide):
    with contextlib.closing(Wire(wide.url)) as connection:
        yield connection


def test_a_front_answers_calls_and_the_server_the_rest_on_one_connection(wide, wire):
    assert wire.ask(call("1"))["output"] == "1\n"
    assert not wire.is_held_by(wide.process)
    assert wire.ask(request("GET /health")) == {"status": "ok"}
    assert wire.is_held_by(wide.process)
    assert wire.ask(call("2"))["output"] == "2\n"
    assert b"connection: close" in wire.head


def test_requests_that_are_sent_together_or_in_scraps_are_answered_in_order(wire):
    for byte in call("0"):
        wire.socket.send(bytes([byte]))
    wire.socket.sendall(call("1", token="wrong") + call("2") + request("POST /v1/warm", "x" * 300_000))
    answers = [wire.answer() for _ in range(4)]
    assert (answers[0]["output"], answers[2]["output"]) == ("0\n", "2\n")
    assert [answers[1]["error"]["type"], answers[3]["error"]["type"]] == ["RemoteError", "InputError"]


def test_a_large_answer_is_whole_before_its_connection_moves(wire):
    wire.socket.sendall(call("open('f', 'wb').write(bytes(9_000_000))") + request("GET /health"))
    time.sleep(1)
    assert base64.b64decode(wire.answer()["attachments"][0]["data"]) == bytes(9_000_000)
    assert wire.answer() == {"status": "ok"}


def test_a_client_that_pauses_keeps_its_connection(wide, wire):
    wire.socket.sendall(call("1")[:30])
    assert eventually(lambda: wire.is_held_by(wide.process), 20)
    assert wire.ask(call("1")[30:])["output"] == "1\n"


def test_a_chunked_call_works_and_a_large_one_is_refused(wide):
    headers = {"Authorization": "Bearer t", "Content-Type": "application/json"}
    chunked = httpx.post(f"{wide.url}/v1/run", content=iter([b'{"code"', b': "3"}']), headers=headers, timeout=60)
    assert chunked.json()["output"] == "3\n"
    assert post(wide, "/v1/run", code="#" * 21_000_000).status_code == 413
    assert post(wide, "/v1/run", code="1", allow_internet=True).status_code == 403


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(wire):
    large = call("#" * 10_000_000, token="wrong")
    for _ in range(31):
        wire.ask(call("", token="wrong")[:-1])
        wire.socket.sendall(b"}")
    for sent in (large, request("GET /v1/nothing"), large):  # In the front, and then in the server.
        assert wire.ask(sent)["error"]["type"] == "RemoteError"


@pytest.mark.long
def test_an_idle_connection_lasts_as_long_as_without_fronts(wire):
    wire.ask(call("1"))
    time.sleep(40)
    assert wire.ask(call("2"))["output"] == "2\n"


def test_files_streams_tools_notebooks_and_sessions_work(wide):
    heard, data = [], os.urandom(3_000_000)
    with kernelexec.connect(wide.url, token="t") as box, box.session() as session:
        code = "import shutil; shutil.copy('in', 'out'); print(getpid())"
        result = box.run(code, files={"in": data}, on_output=heard.append)
        assert (heard[0], result.attachments[0].data) == (f"{wide.process.pid}\n", data)
        assert result.image_record["name"] == "standard"
        for number, each in enumerate(box.map(map(str, range(80)))):
            assert (each.output, session.run(f"{number}").output) == (f"{number}\n",) * 2


def test_a_tenants_quota_holds_for_all_fronts_together(wide):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: post(wide, "/v1/run", "s", code="import time; time.sleep(2)"), range(8))
        assert sorted(answer.status_code for answer in answers) == [200] * 2 + [429] * 6


def test_a_graders_programs_wait_in_one_line_with_or_without_files(wide):
    def graded(number):
        code = f"open('f', 'w').write('{number}'); print({number})"
        return post(wide, "/run_code", "s", code=code, language="python", fetch_files=["f"] * (number % 2)).json()

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(graded, range(12)))
    assert [reply["run_result"]["stdout"] for reply in replies] == [f"{number}\n" for number in range(12)]
    assert [reply["files"] for reply in replies[:2]] == [{}, {"f": "MQ=="}]


def test_a_graders_error_and_a_deep_display_reach_their_client(wide):
    assert "read-only" in post(wide, "/run_code", code="", language="python", files={"/usr/x": ""}).json()["message"]
    code = "deep = []\nfor _ in range(190): deep = [deep]\ndisplay({'application/json': deep}, raw=True)"
    assert "[" * 190 in post(wide, "/v1/run", code=code).text


def test_the_metrics_and_the_log_have_what_fronts_answer(wide):
    def counts():
        text = httpx.get(f"{wide.url}/metrics", headers={"Authorization": "Bearer t"}).text
        names = ('cells_total{language="bash",status="error"}', 'responses_total{status="401"}')
        return [sum(map(float, re.findall(rf"{re.escape(name)} (\S+)", text))) for name in names]

    before = counts()
    post(wide, "/v1/run", "s", code="false", language="bash")
    post(wide, "/v1/run", "wrong", code="1")
    assert eventually(lambda: counts() == [count + 1 for count in before])
    assert eventually(lambda: re.search(r"POST /v1/run: status=200 .* tenant=small", wide.log.read_text()))


def test_a_client_that_disconnects_cancels_its_cell(wire):
    wire.socket.sendall(call("!sleep 73.25"))
    assert eventually(lambda: processes_with("73.25"))
    wire.close()
    assert eventually(lambda: not processes_with("73.25"))


def test_the_server_takes_over_from_a_front_that_is_killed_and_ends_its_cells(box):
    with serving_with_fronts(count=1) as server, contextlib.closing(Wire(server.url)) as wire:
        wire.socket.sendall(call("!sleep 74.25"))
        assert eventually(lambda: processes_with("74.25"))
        fronts_of(server.process.pid)[0].kill()
        assert post(server, "/v1/run", code="1").json()["output"] == "1\n"
        assert eventually(lambda: not processes_with("74.25"))
        assert eventually(lambda: server.log.read_text().count(TAKEN_OVER) == 2, 60)


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_fronts_end_with_their_server_and_sigterm_lets_their_cells_finish(box, signal):
    with serving_with_fronts() as server, contextlib.closing(Wire(server.url)) as wire:
        fronts = fronts_of(server.process.pid)
        wire.socket.sendall(call("!sleep 2.25; echo done"))
        assert eventually(lambda: processes_with("2.25"))
        getattr(server.process, signal)()
        if signal == "terminate":
            assert (wire.answer()["output"], server.process.wait(30)) == ("done\n", 0)
            assert not re.search("WARNING|ERROR|Traceback", server.log.read_text())
        assert eventually(lambda: not any(front.is_running() and front.status() != "zombie" for front in fronts))


def test_on_a_large_machine_fronts_come_and_go_with_the_load_and_no_call_is_lost(box):
    code = """
import sys
from kernelexec.cli.main import main
from kernelexec.server.fronts import server
server.machine_cpus, server.CALLS_A_SERVER, server.IDLE_SECONDS = lambda: 16, 5, 2
sys.argv[1:] = ["serve", "--port", "0", "--no-park", "--log-level", "warning", "--concurrency", "1"]
sys.argv += ["--min-timeout", "1", "--max-timeout", "2"]
main()
"""
    env = os.environ | {"KERNELEXEC_TOKEN": "t"}
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = next(line for line in process.stderr if "Serving on" in line).split()[-1]
            with kernelexec.connect(url, token="t") as client, contextlib.closing(Wire(url)) as wire:
                assert not fronts_of(process.pid)
                while b"connection: close" not in getattr(wire, "head", b""):
                    assert wire.ask(call("1"))["output"] == "1\n"
                assert len(fronts_of(process.pid)) == 2
                # These wait for longer than a server that is stopping would let them, while their fronts are retired.
                with ThreadPoolExecutor(12) as pool:
                    slow = pool.map(client.run, ["import time; time.sleep(1)"] * 12)
                    assert [result.status for result in slow] == ["ok"] * 12
                while fronts_of(process.pid):
                    assert client.run("2").output == "2\n"
                    time.sleep(0.4)
                assert client.run("3").output == "3\n"
        finally:
            process.terminate()


HEADERS = st.lists(st.sampled_from(["Host: h", "X-Content-Length: 7", "Accept: content-length: 9", "X: "]), max_size=4)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(HEADERS, HEADERS, st.sampled_from(["Content-Length: ", "content-LENGTH:"]), st.binary(max_size=50), st.data())
def test_a_calls_size_is_known_once_its_head_has_come(before, after, name, body, data):
    head = "\r\n".join(["POST /run_code HTTP/1.1", *before, f"{name}{len(body)}", *after, "", ""]).encode()
    stream = head + body + call("1")
    cut = data.draw(st.integers(0, len(stream)))
    assert size_of_call(stream[:cut]) == (len(head + body) if cut >= len(head) else None)


@pytest.mark.parametrize(
    "headers",
    [
        "Host: h",
        "Content-Length: 1\r\nContent-Length: 1",
        "Content-Length: 1\r\nTransfer-Encoding: chunked",
        "Content-Length: 1\r\nUpgrade: h2c",
        "Content-Length: +1",
        "Content-Length: 1\r\nE2b-Sandbox-Id: a",
        f"Content-Length: 1\r\nHost: 3000-{'a' * 48}.localhost",
        f"Content-Length: 1\r\nX: {'x' * 20_000}",
    ],
    ids=range(8),
)
def test_a_call_that_is_in_any_doubt_is_left_to_the_server(headers):
    with pytest.raises(NotACallError):
        size_of_call(f"POST /v1/run HTTP/1.1\r\n{headers}\r\n\r\n".encode())
