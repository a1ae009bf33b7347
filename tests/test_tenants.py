"""Several tokens on one server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from mcp import Client
from support import eventually, serving
from test_mcp import over_http

import kernelexec
from kernelexec.server.tenants import load_tenants

TENANTS = """\ufeff[Lab]\r
Token = "lab-token"\r
list-sessions = true\r
max_parked_bytes = "500kB"\r
\r
[shop]\r
token = "shop-token"\r
concurrency = 1\r
queue_size = 1\r
max_sessions = 2\r
"""


@pytest.fixture(scope="module")
def shared(box, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tenants.toml").write_text(TENANTS)
    options = ("--tenants", folder / "tenants.toml", "--state-dir", folder, "--idle-timeout", 1, "--concurrency", 8)
    with serving(*options, token="own-token") as server:
        yield server


@pytest.fixture
def lab(shared):
    with kernelexec.connect(shared.url, token="lab-token", language="bash") as remote:
        yield remote


@pytest.fixture
def shop(shared):
    with kernelexec.connect(shared.url, token="shop-token", language="bash") as remote:
        yield remote


def status_of(server, token, verb, path):
    return httpx.request(verb, server.url + path, headers={"Authorization": f"Bearer {token}"}).status_code


def test_a_tenant_reaches_only_its_own_sessions_awake_or_parked(shared, lab, shop):
    async def over_mcp(session_id):
        async with Client(over_http(SimpleNamespace(url=shared.url, token="shop-token"))) as client:
            return await client.call_tool("code_interpreter", {"code": "1", "session": session_id})

    with lab.session() as session, shop.session():
        for is_parked in (False, True):
            assert eventually(lambda wanted=is_parked: [info.is_parked for info in lab.sessions()] == [wanted])
            for token in ("shop-token", "own-token"):
                for verb, tail in (("GET", ""), ("GET", "/snapshot"), ("POST", "/fork"), ("DELETE", "")):
                    assert status_of(shared, token, verb, f"/v1/sessions/{session.id}{tail}") == 404
        assert "no such session" in asyncio.run(over_mcp(session.id)).content[0].text
        assert (lab.sessions(), session.run("echo mine").output) == ([session.id], "mine\n")


def test_listing_and_metrics_are_rights_that_the_operator_grants(shared, shop):
    with pytest.raises(kernelexec.InputError, match="list_sessions"):
        shop.sessions()
    assert status_of(shared, "own-token", "GET", "/v1/sessions") == 403
    assert [status_of(shared, token, "GET", "/metrics") for token in ("own-token", "lab-token")] == [200, 403]
    assert "tenant=shop" in shared.log.read_text() and "-token" not in shared.log.read_text()


def test_a_tenants_cells_wait_for_its_own_quota_and_leave_the_others_theirs(lab, shop):
    with ThreadPoolExecutor(6) as pool:
        limited = [pool.submit(shop.run, "sleep 1") for _ in range(3)]
        free = [pool.submit(lab.run, "sleep 1") for _ in range(3)]
    assert [call.result().status for call in free] == ["ok"] * 3
    assert sorted(type(call.exception()).__name__ for call in limited) == ["CapacityError", "NoneType", "NoneType"]
    first, second = sorted(call.result().started_at for call in limited if not call.exception())
    assert second - first >= 1


def test_a_tenant_has_a_quota_of_sessions_and_of_parked_bytes(lab, shop):
    with shop.session() as session, lab.session() as large, lab.session() as small:
        with pytest.raises(kernelexec.CapacityError, match="2 sessions"):
            session.fork(2)
        session.fork(1)[0].close()
        large.run("head -c 1M /dev/zero > f")
        small.run("echo")
        assert eventually(
            lambda: {info.id: info.is_parked for info in lab.sessions()} == {large.id: False, small.id: True}
        )


def test_a_snapshot_cannot_bring_a_package_or_a_setting_that_the_server_refuses(box, lab, tmp_path):
    with box.session(packages=["sqlparse"]) as session:
        snapshot = session.save(tmp_path / "snapshot")
    with pytest.raises(kernelexec.InputError, match="does not allow the package sqlparse"):
        lab.resume(snapshot)
    with pytest.raises(kernelexec.InputError, match="does not allow internet"):
        lab.resume(snapshot, allow_internet=True)
    with pytest.raises(kernelexec.InputError, match="mounts cannot be set"):
        lab.resume(snapshot, mounts={"/data": "/etc"})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('a = "token"', "must be a table"),
        ("[a]", "token: Field required"),
        ('[a]\ntoken = "é"', "plain ASCII"),
        ('[a]\ntoken = "t"\nsessions = 1', "max_sessions"),
        ('["../a"]\ntoken = "t"', "name"),
        ("", "no tenant"),
    ],
)
def test_a_bad_file_of_tenants_gives_its_cause(tmp_path, text, says):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(kernelexec.InputError, match=says):
        load_tenants(tmp_path / "t.toml")
