"""What the host holds is bounded by its cost in memory, and nothing that a cell or a client does holds it up."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import uvicorn
from starlette.testclient import TestClient
from support import eventually, serving

import kernelexec
from kernelexec.api import history, read_ahead
from kernelexec.config import load_settings
from kernelexec.sandbox.limits.watchdog import Watchdog
from kernelexec.server import cells, connections
from kernelexec.server.app import create_app

MIB = 2**20


def peak_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_json_displays_are_counted_as_they_are_once_parsed(box):
    program = """import kernelexec, resource
box = kernelexec.Interpreter()
box.run("1")
before = resource.getrusage(0).ru_maxrss
result = box.run("for _ in range(12): display({'application/json': [[]] * 800_000}, raw=True)")
print((resource.getrusage(0).ru_maxrss - before) // 1024, result.truncated, len(result.outputs))"""
    growth, truncated, kept = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stdout.split()
    assert (int(growth) < 256, truncated, int(kept) > 0) == (True, "True", True)


@pytest.mark.parametrize(
    "code",
    [
        "display({'text/plain': 'a'}, metadata={'m': 'x' * 200_000}, raw=True)",
        "for _ in range(2): echo(text='x' * 100_000)",
        "#" * 200_000,
        "raise ValueError('x' * 100_000)",
    ],
    ids=["metadata", "tool calls", "code", "errors"],
)
def test_all_of_a_cell_counts_towards_the_history(box, monkeypatch, code):
    monkeypatch.setattr(history, "MAX_HISTORY_BYTES", MIB)
    with box.session(tools={"echo": lambda text: text}) as session:
        for _ in range(20):
            session.run(code)
        session.run("'the last'")
        text = json.dumps(session.notebook())
    assert len(text) < 2 * MIB and "history" in text and "the last" in text


def test_map_stops_reading_ahead_when_its_results_or_inputs_are_large(box, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_BYTES", MIB)
    ran, read = [], []
    tools = {"tell": lambda: ran.append(1)}
    results = box.map(["tell(); open('f', 'wb').write(bytes(2**21))"] * 20, tools=tools)
    next(results)
    time.sleep(1)
    assert len(ran) <= 10
    assert len(list(results)) == 19
    next(box.map(read.append(1) or {"code": "1", "stdin": bytes(MIB)} for _ in range(20)))
    assert len(read) == 1


@pytest.mark.alone
def test_a_tools_generator_delays_no_other_cells_deadline(box):
    def slowly():
        time.sleep(3)
        yield 1

    with ThreadPoolExecutor() as pool:
        other = pool.submit(box.run, "import time; time.sleep(0.1); print(slowly())", tools=[slowly])
        assert box.run("sleep 9", language="bash", timeout=1).duration_ms < 1500
        assert other.result().output == "[1]\n"


def test_resets_at_once_all_return(box):
    with box.session(language="bash") as session, ThreadPoolExecutor() as pool:
        running = pool.submit(session.run, "sleep 30")
        time.sleep(0.2)
        assert [reset.result(10) for reset in [pool.submit(session.reset) for _ in range(4)]] == [None] * 4
        assert (running.result().state_lost, session.run("echo on").output) == (True, "on\n")


@pytest.mark.alone
def test_many_displays_with_one_id_take_time_in_line_with_their_number(box):
    result = box.run("for n in range(9000): display({'text/plain': str(n)}, raw=True, display_id='one');", timeout=8)
    assert (result.status, {output["data"]["text/plain"] for output in result.outputs}) == ("ok", {"8999"})


def test_the_watchdog_goes_on_after_an_error(box, monkeypatch):
    failures = [OSError(24, "Too many open files")] * 3
    enforce = Watchdog._enforce

    def failing_at_first(self):
        if failures:
            raise failures.pop()
        return enforce(self)

    monkeypatch.setattr(Watchdog, "_enforce", failing_at_first)
    result = box.run("import time; x = b'x' * 2**29; time.sleep(9)", memory="256MiB", cgroups=False)
    assert (result.status, failures) == ("out_of_memory", [])


@pytest.mark.alone
def test_a_large_attachment_or_body_neither_swells_nor_stalls_the_server(box):
    with (
        serving(token="t") as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer t"}, timeout=60) as api,
    ):
        at_rest = peak_of(server.process.pid)
        body = b'{"code": "1", "args": [%b[]]}' % (b"[]," * 7_000_000)
        assert api.post("/v1/run", content=body, headers={"Content-Type": "application/json"}).status_code == 422
        assert peak_of(server.process.pid) - at_rest < 100 * MIB

        def download(stream):
            call = {"code": "head -c 250M /dev/zero > f", "language": "bash", "stream": stream}
            with api.stream("POST", "/v1/run", json=call) as response:
                return sum(map(len, response.iter_raw()))

        with ThreadPoolExecutor() as pool:
            for stream in (False, True):
                downloading = pool.submit(download, stream)
                waits = [api.get("/health").elapsed.total_seconds() for _ in iter(downloading.done, True)]
                assert (downloading.result() > 333 * MIB, max(waits) < 0.5) == (True, True)
        assert peak_of(server.process.pid) - at_rest < 600 * MIB


@pytest.mark.parametrize("is_read", [True, False])
def test_the_server_frees_a_large_answer_once_it_is_sent_or_abandoned(box, is_read):
    call = {"code": "head -c 100M /dev/zero > f", "language": "bash"}
    with (
        serving(token="t") as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer t"}, timeout=60) as api,
    ):
        session = f"/v1/sessions/{api.post('/v1/sessions', json={}).json()['id']}"
        process = psutil.Process(server.process.pid)
        at_rest = process.memory_info().rss
        for verb, path, body in [
            ("POST", "/v1/run", call),
            ("POST", f"{session}/run", call | {"stream": True}),
            ("GET", f"{session}/files/f", None),
        ]:
            with api.stream(verb, path, json=body) as response:
                assert process.memory_info().rss > at_rest + 90 * MIB
                assert not is_read or len(response.read()) >= 100 * MIB
            assert eventually(lambda: process.memory_info().rss < at_rest + 50 * MIB), path


@pytest.fixture
def impatient(box, monkeypatch):
    """The port of a server in this process, which waits a second instead of thirty."""
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 1)
    app = create_app(kernelexec.AsyncInterpreter(spares=0), "t")
    server = uvicorn.Server(uvicorn.Config(app, http=connections.ImpatientProtocol, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        yield server, listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def request_for(code, length=None):
    body = json.dumps({"code": code, "language": "bash"})
    head = "POST /v1/run HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode()


def test_a_client_that_stalls_is_dropped_and_one_that_waits_for_its_cell_is_not(impatient):
    server, port = impatient
    sent = [b"", b"POST /v1/run HT", request_for("echo", length=999), request_for("head -c 50M /dev/zero > f")]
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(len(sent) + 1)]
    for client, data in zip(clients, [*sent, request_for("sleep 2; echo waited")], strict=True):
        client.sendall(data)
    assert eventually(lambda: len(server.server_state.connections) == len(clients))
    assert clients[-1].recv(12) == b"HTTP/1.1 200"
    clients[-1].close()
    assert eventually(lambda: not server.server_state.connections, 20)


def test_a_stream_ends_with_an_error_if_the_server_fails(impatient, monkeypatch):
    remote = kernelexec.connect(f"http://127.0.0.1:{impatient[1]}", token="t")
    with remote, monkeypatch.context() as patches:
        patches.setattr("kernelexec.server.metrics.Metrics.count_cell", lambda *_: 1 / 0)
        with pytest.raises(kernelexec.KernelExecError, match="server failed"):
            remote.run("echo 1", language="bash", on_output=print)
        patches.undo()
        patches.setattr(cells, "result_parts", lambda _: 1 / 0)
        with pytest.raises(kernelexec.RemoteError, match="may have run"):
            remote.run("echo 1", language="bash", on_output=print)


def test_a_deleted_cache_is_built_again_and_health_says_so_meanwhile(box, monkeypatch):
    """The image is a copy made of links, and so is what takes the place of its build."""
    real = load_settings().cache_dir
    image = box.run("").environment["image"]
    cache = real / "test-deleted"

    def link_image(draft):
        shutil.copytree(
            real / "images" / image, draft, True, shutil.ignore_patterns("packages"), os.link, dirs_exist_ok=True
        )
        (draft / "packages").mkdir()

    monkeypatch.setattr("kernelexec.images.store.build_image", lambda spec, draft, *_: link_image(draft))
    try:
        with TestClient(
            create_app(kernelexec.AsyncInterpreter(cache_dir=cache), "t"), headers={"Authorization": "Bearer t"}
        ) as api:
            session = api.post("/v1/sessions", json={"files": {"f": "a2VwdA=="}}).json()["id"]
            shutil.rmtree(cache / "images")
            assert api.get("/health").status_code == 503
            assert api.post("/v1/run", json={"code": "6 * 7"}).json()["output"] == "42\n"
            assert api.get(f"/v1/sessions/{session}/files/f").text == "kept"
            assert api.get("/health").json() == {"status": "ok"}
    finally:
        shutil.rmtree(cache)
