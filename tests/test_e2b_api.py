"""Who may use E2B's API, and what it makes of bad input. tests/clients has its SDK."""

import contextlib
import gzip
import json
import os
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import eventually, serving

from kernelexec.errors import InputError
from kernelexec.server.connections import PATIENCE_SECONDS
from kernelexec.server.e2b import results, rpc


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    tenants = tmp_path_factory.mktemp("e2b") / "tenants.toml"
    tenants.write_text("[a]\ntoken = 'key-a'\n[b]\ntoken = 'key-b'\nmax_sessions = 1\n")
    limits = ("--disk", "8MiB", "--idle-timeout", 1, "--no-park")
    with serving("--tenants", tenants, *limits, token=None) as running:
        yield running


@contextlib.contextmanager
def sandbox(server, key="key-a", **body):
    """Yields what creating it gave, and a client that is let into it."""
    made = httpx.post(f"{server.url}/v2/sandboxes", json=body, headers={"X-API-Key": key}).raise_for_status().json()
    headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    try:
        with httpx.Client(base_url=server.url, headers=headers, timeout=60) as http:
            yield made, http
    finally:
        httpx.delete(f"{server.url}/sandboxes/{made['sandboxID']}", headers={"X-API-Key": key})


def lines_of(response):
    return list(map(json.loads, response.raise_for_status().iter_lines()))


def command(http, script):
    start = rpc.frame({"process": {"cmd": "/bin/bash", "args": ["-c", script]}, "stdin": False})
    return http.post("/process.Process/Start", content=start, headers={"Content-Type": rpc.STREAM_TYPE}).content


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/execute", {"code": "1", "language": "js"}, "does not support the language 'js'"),
        ("/contexts", {"language": "java"}, "does not support the language 'java'"),
        ("/contexts", {"cwd": "/usr/new"}, "'/usr/new': it is read-only"),
    ],
)
def test_a_refused_cell_has_the_status_whose_words_the_js_sdk_shows(shared, path, body, words):
    with sandbox(shared) as (_, http):
        refusal = http.post(path, json=body)
    assert refusal.status_code == 404
    assert words in refusal.text


def test_a_sandbox_opens_only_to_its_own_token(shared):
    with sandbox(shared) as (made, http), sandbox(shared) as (other, _):
        assert lines_of(http.post("/execute", json={"code": "6 * 7"}))[1]["text"] == "42"
        requests = [
            ("POST", "/execute"),
            ("GET", "/files?path=x"),
            ("GET", "/health"),
            ("POST", "/process.Process/List"),
        ]
        for token in ("", "key-a", other["envdAccessToken"], made["trafficAccessToken"]):
            headers = {"X-Access-Token": token, "E2B-Traffic-Access-Token": token, "X-API-Key": "key-a"}
            assert {http.request(*request, headers=headers).status_code for request in requests} == {401}
        traffic = {"X-Access-Token": "", "E2B-Traffic-Access-Token": made["trafficAccessToken"]}
        assert http.get("/contexts", headers=traffic).status_code == 200
        assert http.get("/contexts", headers={"X-Access-Token": ""}).status_code == 401
        assert http.get("/v2/sandboxes").status_code == 401
        assert http.post("/v1/run", json={"code": "1"}).status_code == 501
        assert httpx.get(f"{shared.url}/files?path=/etc/hosts&signature=v1_x").status_code == 401
    log = shared.log.read_text()
    assert "POST /execute: status=200" in log
    assert not any(secret in log for secret in ("key-a", made["envdAccessToken"], made["sandboxID"]))


def test_a_tenant_sees_only_its_own_and_keeps_to_its_quota(shared):
    as_b = {"X-API-Key": "key-b"}
    kernel = httpx.post(f"{shared.url}/api/kernels?token=key-a").json()["id"]
    assert httpx.get(f"{shared.url}/api/kernels/{kernel}?token=key-b").status_code == 404
    with sandbox(shared) as (made, _), sandbox(shared, "key-b") as (own, _):
        path = f"{shared.url}/sandboxes/{made['sandboxID']}"
        snapshot = httpx.post(f"{path}/snapshots", headers={"X-API-Key": "key-a"}).json()["snapshotID"]
        assert [entry["sandboxID"] for entry in httpx.get(f"{shared.url}/v2/sandboxes", headers=as_b).json()] == [
            own["sandboxID"]
        ]
        assert {httpx.request(verb, path, headers=as_b).status_code for verb in ("GET", "DELETE")} == {404}
        assert httpx.post(f"{shared.url}/sandboxes", json={"templateID": snapshot}, headers=as_b).status_code == 404
        assert httpx.post(f"{shared.url}/sandboxes", headers=as_b).json()["code"] == 429


def test_asking_for_the_internet_gives_what_the_server_allows(shared):
    with sandbox(shared, allow_internet_access=True, secure=True) as (made, _):
        path = f"{shared.url}/sandboxes/{made['sandboxID']}"
        assert httpx.get(path, headers={"X-API-Key": "key-a"}).json()["allowInternetAccess"] is False
        assert "no state_dir" in httpx.post(f"{path}/pause", headers={"X-API-Key": "key-a"}).json()["message"]
    with (
        pytest.raises(httpx.HTTPStatusError, match="403"),
        sandbox(shared, network={"denyOut": ["0.0.0.0/0"], "allowOut": ["example.com"]}),
    ):
        pass


def test_a_sandbox_is_found_by_its_host_name_and_has_a_domain_of_the_servers(shared):
    headers = {"X-API-Key": "key-a", "Host": "api.sandboxes.example"}
    made = httpx.post(f"{shared.url}/sandboxes", headers=headers).json()
    assert made["domain"] == "sandboxes.example"

    def health(port):
        by_host = {"Host": f"{port}-{made['sandboxID']}.sandboxes.example", "X-Access-Token": made["envdAccessToken"]}
        return httpx.get(f"{shared.url}/health", headers=by_host)

    assert (health(49983).status_code, "exposing" in health(3000).text) == (204, True)
    httpx.delete(f"{shared.url}/sandboxes/{made['sandboxID']}", headers=headers)
    assert (health(49983).status_code, "was not found" in health(49983).text) == (502, True)


def test_a_running_sandbox_does_not_idle_out(shared):
    with sandbox(shared) as (_, http):
        lines_of(http.post("/execute", json={"code": "n = 42"}))
        native = httpx.post(f"{shared.url}/v1/sessions", headers={"Authorization": "Bearer key-a"}).json()["id"]
        url = f"{shared.url}/v1/sessions/{native}"
        assert eventually(lambda: httpx.get(url, headers={"Authorization": "Bearer key-a"}).status_code == 410)
        assert lines_of(http.post("/execute", json={"code": "n"}))[1]["text"] == "42"


def test_an_upload_that_fails_leaves_the_old_file(shared):
    with sandbox(shared) as (_, http):
        http.post("/files?path=f", content=b"old")
        packed = gzip.compress(bytes(50_000_000))
        assert http.post("/files?path=f", content=packed, headers={"Content-Encoding": "gzip"}).status_code == 507
        cut = gzip.compress(bytes(3_000_000))[:-20]
        assert "gzip" in http.post("/files?path=f", content=cut, headers={"Content-Encoding": "gzip"}).text
        assert http.get("/files?path=f").content == b"old"
        assert ".upload" not in http.post("/filesystem.Filesystem/ListDir", json={"path": "."}).text


def test_a_file_is_read_as_the_sandbox_sees_it(shared, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    with sandbox(shared) as (_, http):
        assert b'"exited":true' in command(http, f"ln -s {tmp_path}/secret link; mkfifo pipe")
        statuses = {
            "link": 404,
            f"../../..{tmp_path}/secret": 404,
            "pipe": 400,
            "/dev/zero": 400,
            "/tmp": 400,
            "a\0": 400,
        }
        assert {path: http.get("/files", params={"path": path}).status_code for path in statuses} == statuses


def test_a_command_has_the_walls_of_a_cell(shared):
    with sandbox(shared) as (_, http):
        look = "grep -E '^(Cap|NoNewPrivs|Seccomp|Uid)' /proc/self/status; readlink /proc/self/ns/*; ulimit -a; ls /proc/self/fd"
        command(http, f"({look}) > of-command")
        lines_of(http.post("/execute", json={"code": f"import os; os.system({f'({look}) > of-cell'!r})"}))
        of_command, of_cell = (http.get(f"/files?path=of-{name}").text for name in ("command", "cell"))
        assert "CapEff:\t0000000000000000" in of_command
        assert of_command == of_cell


@given(st.lists(st.text()), st.integers(1, 4))
def test_frames_are_read_whole_or_refused(texts, cut):
    body = b"".join(map(rpc.frame, texts))
    assert list(map(json.loads, rpc.messages_in(body))) == texts
    with pytest.raises(InputError):
        list(rpc.messages_in(body + rpc.frame("last")[:-cut]))


@given(st.text(st.sampled_from("a\n\r\x0b\x0c\x1c\x85\u2028\u2029é\\")))
def test_any_text_stays_one_line(text):
    (only,) = results.line("stdout", text=text).decode().splitlines()
    assert json.loads(only)["text"] == text


@pytest.mark.long
def test_a_commands_output_waits_for_a_client_that_reads_late(shared):
    start = rpc.frame({"process": {"cmd": "head", "args": ["-c", "3000000", "/dev/zero"]}})
    with sandbox(shared) as (_, http), http.stream("POST", "/process.Process/Start", content=start) as response:
        time.sleep(PATIENCE_SECONDS + 3)
        body = response.read()
    assert len(body) > 4_000_000 and body.endswith(rpc.last_frame())


def test_snapshots_and_paused_sandboxes_share_their_quota(tmp_path):
    with (
        serving("--state-dir", tmp_path, "--max-parked-bytes", "3MB", token="key-a") as server,
        sandbox(server) as (made, http),
    ):
        http.post("/files?path=f", content=os.urandom(2_000_000))
        path, key = f"{server.url}/sandboxes/{made['sandboxID']}", {"X-API-Key": "key-a"}
        assert [
            httpx.post(f"{path}/{step}", headers=key).status_code for step in ("snapshots", "snapshots", "pause")
        ] == [201, 507, 400]
        assert http.get("/health").status_code == 204
