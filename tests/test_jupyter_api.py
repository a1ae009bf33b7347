"""Jupyter's kernel API, by its wire format. tests/clients has its real clients."""

import contextlib
import json
import struct
import time

import httpx
import jupyter_wire
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_wire import text_in
from support import eventually, processes_with, serving
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from kernelexec.server.jupyter import frames


@pytest.fixture
def kernel(server):
    with jupyter_wire.kernel(server.url, server.token) as started:
        yield started


def begin(kernel, code):
    """Send a cell, and wait for its first output."""
    message_id = kernel.send("execute_request", code=code)
    while kernel.receive()["msg_type"] != "stream":
        pass
    return message_id


def test_a_cell_gives_its_messages_in_jupyters_order(kernel):
    reply, published = kernel.execute("print('a'); display(1); 2")
    kinds = ["status", "execute_input", "stream", "display_data", "execute_result", "status"]
    assert [message["msg_type"] for message in published] == kinds
    assert (reply["content"]["status"], published[4]["content"]["execution_count"]) == ("ok", 1)
    assert kernel.ask("complete_request", code="prin", cursor_pos=4)[0]["content"]["matches"] == ["print"]
    assert kernel.ask("inspect_request", code="len", cursor_pos=3)[0]["content"]["found"]
    assert "does not support debug_request" in kernel.ask("debug_request", "control")[0]["content"]["evalue"]


@pytest.mark.parametrize(("name", "code"), [("ir", "cat(6 * 7)"), ("bash", "printf 42")])
def test_each_language_is_a_kernelspec(server, name, code):
    with jupyter_wire.kernel(server.url, server.token, name=name) as kernel:
        assert name in kernel.http.get("/api/kernelspecs").json()["kernelspecs"]
        assert text_in(kernel.execute(code)[1]) == "42"
        assert "No such kernel" in kernel.http.post("/api/kernels", json={"name": "julia"}).json()["message"]


def test_a_bare_request_with_the_token_in_the_query_is_enough(server):
    started = httpx.post(f"{server.url}/api/kernels?token={server.token}").json()
    path = f"/api/kernels/{started['id']}"
    with connect(f"{server.url.replace('http', 'ws')}{path}/channels?token={server.token}", proxy=None) as socket:
        code = "print('\\x01' * 3_000_000)"  # In JSON it is 18 times the frame that this client takes.
        socket.send(
            json.dumps(
                {"header": {"msg_type": "execute_request", "date": ""}, "content": {"code": code}, "buffers": {}}
            )
        )
        messages = [json.loads(socket.recv(60))]
        while messages[-1]["content"].get("execution_state") != "idle":
            messages.append(json.loads(socket.recv(60)))
    assert text_in(messages) == "\x01" * 3_000_000 + "\n"
    assert httpx.delete(f"{server.url}{path}?token={server.token}").status_code == 204
    assert server.token not in server.log.read_text()
    assert started["id"] not in server.log.read_text()


def test_large_requests_cannot_pile_up_behind_a_running_cell(kernel):
    begin(kernel, "print(flush=True); import time; time.sleep(60)")
    sent = [kernel.send("execute_request", code="#" * 7_000_000) for _ in range(11)]
    refusal = kernel.receive()
    assert (refusal["parent_header"]["msg_id"], refusal["content"]["ename"]) == (sent[-1], "CapacityError")


def test_a_message_that_no_cell_could_fill_is_refused_unread(kernel):
    assert "8 MiB" in kernel.execute("#" * 9 * 2**20)[0]["content"]["evalue"]
    with pytest.raises(ConnectionClosed):
        kernel.execute("#" * 21 * 2**20)


def test_nothing_works_without_the_token(server, kernel):
    for path in ("/api", "/api/kernels", kernel.path, "/api/kernels?token=wrong"):
        assert httpx.get(server.url + path).status_code == 403
    with pytest.raises(InvalidStatus), connect(kernel.url + "wrong", proxy=None):
        pass
    assert httpx.post(f"{server.url}/v1/run?token={server.token}", json={"code": "1"}).status_code == 401


def test_an_error_aborts_the_cells_that_wait(kernel):
    sent = [kernel.send("execute_request", code=code) for code in ("import time; time.sleep(0.5); 1 / 0", "n = 1")]
    assert [kernel.answer_to(message_id)[0]["content"]["status"] for message_id in sent] == ["error", "aborted"]
    assert kernel.execute("n")[0]["content"]["ename"] == "NameError"


def test_an_interrupt_keeps_the_state_and_a_restart_the_files(kernel):
    running = begin(kernel, "import time; n = 1; open('f', 'w').close(); print(); time.sleep(60)")
    assert kernel.http.get(kernel.path).json()["execution_state"] == "busy"
    assert kernel.http.post(f"{kernel.path}/interrupt").status_code == 204
    assert kernel.answer_to(running)[0]["content"]["ename"] == "KeyboardInterrupt"
    begin(kernel, "print(n); time.sleep(60)")
    assert kernel.http.post(f"{kernel.path}/restart").status_code == 200
    reply, published = kernel.execute("import os; print(os.listdir(), 'n' in dir())")
    assert (text_in(published), reply["content"]["execution_count"]) == ("['f'] False\n", 1)


def test_deleting_a_kernel_kills_its_cell(kernel):
    begin(kernel, "print()\n!sleep 6017")
    assert eventually(lambda: processes_with("6017"))
    assert kernel.http.delete(kernel.path).status_code == 204
    assert eventually(lambda: not processes_with("6017"))
    assert kernel.http.get(kernel.path).status_code == 404
    assert kernel.description["id"] not in kernel.http.get("/api/kernels").text


def test_a_client_that_connects_again_gets_what_it_missed(kernel):
    running = begin(kernel, "import os, time; print(); time.sleep(1); print('late')")
    kernel.socket.close()
    assert eventually(lambda: kernel.http.get(kernel.path).json()["execution_state"] == "idle")
    kernel.connect()
    assert text_in(kernel.answer_to(running)[1]) == "late\n"


def test_a_frame_that_is_no_message_closes_the_socket_with_the_reason(kernel):
    kernel.socket.send("[]")
    with pytest.raises(ConnectionClosed, match="no header"):
        kernel.receive()


def test_the_binary_subprotocol_is_spoken(kernel):
    with connect(kernel.url, subprotocols=[frames.V1_SUBPROTOCOL], proxy=None) as socket:
        pieces = [b"shell", b'{"msg_type": "kernel_info_request"}', b"{}", b"{}", b"{}"]
        offsets = [56 + sum(map(len, pieces[:count])) for count in range(6)]
        socket.send(struct.pack("<7Q", 6, *offsets) + b"".join(pieces))
        kinds = [frames.decode(socket.recv(10), is_v1=True).kind for _ in range(3)]
    assert kinds == ["status", "kernel_info_reply", "status"]


@given(st.binary(max_size=80) | st.text(max_size=30), st.booleans())
def test_any_frame_is_a_message_or_is_refused(frame, is_v1):
    with contextlib.suppress(ValueError):
        assert isinstance(frames.decode(frame, is_v1=is_v1).kind, str)


@given(st.dictionaries(st.text(), st.text()), st.booleans())
def test_a_frame_keeps_its_content(content, is_v1):
    message = {
        "channel": "control",
        "header": {"msg_type": "a"},
        "parent_header": {},
        "metadata": {},
        "content": content,
    }
    assert frames.decode(frames.encode(message, is_v1=is_v1), is_v1=is_v1) == (
        "a",
        "control",
        {"msg_type": "a"},
        content,
    )


def test_a_kernel_outlasts_the_server(tmp_path):
    with serving("--state-dir", tmp_path, token="t") as first, httpx.Client(base_url=first.url) as http:
        kernel = jupyter_wire.Kernel(http, http.post("/api/kernels?token=t").json(), "t")
        kernel.execute("n = 42")
        stopping = time.monotonic()
    assert time.monotonic() - stopping < 30, "an open socket does not hold the server up"
    with serving("--state-dir", tmp_path, token="t") as second, httpx.Client(base_url=second.url) as http:
        (description,) = http.get("/api/kernels?token=t").json()
        reply, published = jupyter_wire.Kernel(http, description, "t").execute("print(n)")
        assert (description["id"], text_in(published)) == (kernel.description["id"], "42\n")
        assert reply["content"]["execution_count"] == 2
