"""What the log and the spans tell, and what they never hold."""

import json
import logging
import re
import subprocess
import sys

import httpx
import pytest
from support import cli, eventually, serving

import kernelexec

SECRET = "hunter2"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "kernelexec")
    return caplog


def test_a_call_is_logged_from_its_sandboxs_making_to_its_end(log):
    with kernelexec.Interpreter(runtime="bubblewrap", spares=0) as box:
        box.run("exit 3", language="bash")
    (sandbox,) = re.findall(r"Sandbox (\w+) cell 1: language=bash status=error exit_code=3 duration_ms=\d", log.text)
    assert f"Sandbox {sandbox} was created on bubblewrap" in log.text
    assert f"Sandbox {sandbox} was closed" in log.text
    assert {record.name.split(".")[0] for record in log.records} == {"kernelexec"}


def test_a_limit_is_logged_by_name(box, log):
    box.run("head -c 9M /dev/zero > big", language="bash", disk="1MiB")
    assert re.search(r"Sandbox \w+ cell 1 reached its limit on disk", log.text)


def test_a_full_pool_is_logged(log):
    with kernelexec.Interpreter(max_sessions=0) as box, pytest.raises(kernelexec.CapacityError):
        box.session().open()
    assert "Limit reached: 0 sessions are open" in log.text


def test_the_log_has_nothing_of_the_users(box, log, language):
    def look_up(text):
        raise ValueError(text)

    code = {
        "python": f"print('{SECRET}'); open('{SECRET}.out', 'w').write('1'); look_up(text='{SECRET}')",
        "r": f"cat('{SECRET}'); writeLines('1', '{SECRET}.out'); look_up(text = '{SECRET}')",
        "bash": f"""echo {SECRET} | tee {SECRET}.out; look_up '{{"text": "{SECRET}"}}'""",
    }[language]
    result = box.run(code, language=language, files={SECRET: SECRET}, env={"KEY": SECRET}, tools=[look_up])
    box.run(f"curl http://{SECRET}.invalid", language="bash", allow_hosts=["other.invalid"])
    assert (result.status, len(result.attachments)) == ("error", 1)
    assert "The tool look_up failed with ValueError" in log.text
    assert "The proxy refused a host" in log.text
    assert SECRET not in log.text


def test_the_server_logs_each_request_without_what_would_grant_access():
    with serving(token=SECRET) as server, httpx.Client(base_url=server.url) as client:
        assert client.get(f"/v1/tool?{SECRET}").status_code == 401
        client.headers["Authorization"] = f"Bearer {SECRET}"
        session = client.post("/v1/sessions").json()["id"]
        client.put(f"/v1/sessions/{session}/files/{SECRET}.txt", content=SECRET)
        client.post(f"/v1/sessions/{session}/run", json={"code": f"'{SECRET}'"})
        assert eventually(lambda: "POST /v1/sessions/{id}/run: status=200" in server.log.read_text())
        text = server.log.read_text()
    (logged_id,) = re.findall(r"Session (\w+) was opened", text)
    assert "status=401" in text
    assert re.search(rf"PUT /v1/sessions/\S+: status=204 duration_ms=[\d.]+ id={logged_id}", text)
    assert (SECRET in text, session in text) == (False, False)


def test_a_command_logs_only_when_asked():
    assert cli("run", "-c", "1;").stderr == ""
    assert "cell 1: language=python status=ok" in cli("run", "-c", "1;", "--log-level", "INFO").stderr


TRACED = """
import json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import kernelexec

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
exec(sys.argv[1])
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""
A_CALL = f"""
with kernelexec.Interpreter() as box, trace.get_tracer("app").start_as_current_span("app"):
    box.run("same(text='{SECRET}'); exit(3)", tools=dict(same=lambda text: text))
"""
A_SERVED_SESSION = f"""
from starlette.testclient import TestClient
from kernelexec.server.app import create_app

with TestClient(create_app(kernelexec.AsyncInterpreter(), "t"), headers=dict(authorization="Bearer t")) as client:
    session = client.post("/v1/sessions", json=dict()).json()["id"]
    client.put("/v1/sessions/" + session + "/files/{SECRET}.txt", content=b"1").raise_for_status()
print(session)
"""


def traced(program):
    """The lines that it printed, of which the last has its spans."""
    done = subprocess.run([sys.executable, "-c", TRACED, program], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def test_a_servers_spans_hold_no_sessions_id_and_no_files_name():
    session, spans = traced(A_SERVED_SESSION)
    assert "kernelexec.session.open" in spans
    assert session not in spans
    assert SECRET not in spans


def test_spans_hang_below_the_callers_own():
    (printed,) = traced(A_CALL)
    spans = {span["name"]: span for span in json.loads(printed)}
    names = {span["context"]["span_id"]: name for name, span in spans.items()}
    parents = {name: names.get(span["parent_id"]) for name, span in spans.items()}
    assert parents["kernelexec.call"] == "app"
    assert parents["kernelexec.cell"] == parents["kernelexec.collect"] == "kernelexec.call"
    assert parents["kernelexec.tool"] == "kernelexec.cell"
    assert spans["kernelexec.cell"]["attributes"]["kernelexec.exit_code"] == 3
    assert {"kernelexec.sandbox.create", "kernelexec.kernel.start"} <= spans.keys()
    assert SECRET not in printed
