import os
import secrets

import pytest
from loopback import bring_loopback_up, has_only_loopback
from support import serving


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if not has_only_loopback():
        pytest.exit("Run these through tests/test_clients.py, which takes the network away.", 1)
    bring_loopback_up()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def server(only_loopback):
    with serving(token=f"e2b_{secrets.token_hex(20)}") as running:
        yield running


@pytest.fixture
def point_e2b_at(monkeypatch):
    def point(server):
        for name, value in {"API_URL": server.url, "SANDBOX_URL": server.url, "API_KEY": server.token}.items():
            monkeypatch.setenv(f"E2B_{name}", value)

    return point
