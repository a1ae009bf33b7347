"""A plain client of Jupyter's kernel API, and a stock server to compare with."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import uuid

import httpx
from support import eventually
from websockets.sync.client import connect


class Kernel:
    def __init__(self, http, description, token):
        self.http = http
        self.description = description
        self.path = f"/api/kernels/{description['id']}"
        self.url = f"{http.base_url}".rstrip("/").replace("http", "ws", 1) + f"{self.path}/channels?token={token}"
        self.connect()

    def connect(self):
        self.socket = connect(f"{self.url}&session_id=one", proxy=None, max_size=None).__enter__()

    def send(self, kind, channel="shell", **content):
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": kind,
            "session": "one",
            "username": "",
            "version": "5.3",
            "date": "",
        }
        parts = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        self.socket.send(json.dumps(parts | {"channel": channel}))
        return header["msg_id"]

    def receive(self):
        return json.loads(self.socket.recv(60))

    def answer_to(self, message_id):
        """The reply, and what was published."""
        reply, published = None, []
        while not (reply and published and published[-1]["content"].get("execution_state") == "idle"):
            message = self.receive()
            if message["parent_header"].get("msg_id") != message_id:
                continue
            if message["channel"] == "iopub":
                published.append(message)
            else:
                reply = message
        return reply, published

    def ask(self, kind, channel="shell", **content):
        return self.answer_to(self.send(kind, channel, **content))

    def execute(self, code, **options):
        return self.ask("execute_request", code=code, **{"silent": False, **options})


@contextlib.contextmanager
def kernel(url, token, **body):
    with httpx.Client(base_url=url, headers={"Authorization": f"token {token}"}, timeout=60) as http:
        started = Kernel(http, http.post("/api/kernels", json=body or None).raise_for_status().json(), token)
        try:
            yield started
        finally:
            started.socket.close()
            http.delete(started.path)


def text_in(messages):
    return "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")


@contextlib.contextmanager
def stock_server(folder, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command.append("--ZMQChannelsWebsocketConnection.limit_rate=False")  # Or it would drop output.
    env = os.environ | {"JUPYTER_TOKEN": "stock", "HOME": str(folder), **variables}

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api").is_success

    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            assert eventually(answers, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
