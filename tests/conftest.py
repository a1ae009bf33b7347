import fcntl
import math
import os
import secrets
from pathlib import Path

import pytest
from hypothesis import settings
from support import engine_is_there, serving

import kernelexec

settings.register_profile("quick", derandomize=True, max_examples=200, deadline=None, database=None)
settings.load_profile("quick")
for name in [name for name in os.environ if name.startswith("KERNELEXEC_") and name != "KERNELEXEC_CACHE_DIR"]:
    del os.environ[name]

collect_ignore = ["clients"]  # test_clients.py runs them, with no network.
# By the marker.
ONLY_ON = {"semantics": ("bubblewrap", "docker"), "interface": ("bubblewrap", "http")}


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Servers park their sessions in the user's state folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def idle_interpreters_stay_idle():
    """One worker's would otherwise start containers just as the other's test has the machine `alone`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kernelexec.backends.local.container_spares._LULL_SECONDS", math.inf)
        yield


def pytest_addoption(parser):
    parser.addoption("--full-image", action="store_true", help="also build and test the largest image")
    parser.addoption(
        "--clients", action="store_true", help="also run other projects' clients, from the extra of that name"
    )
    parser.addoption("--ordinary-user", action="store_true", help="under root, repeat the sandbox's tests as a user")
    parser.addoption(
        "--emulated", action="store_true", help="give cells ten minutes and keep no spares, for .ci/systemd"
    )


def turn_of(item):
    """A test that needs the machine alone would idle its worker while a long one ran. So those are kept apart."""
    if item.get_closest_marker("long"):
        return 0
    return 2 if item.get_closest_marker("alone") and "backend" not in item.fixturenames else 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_repetition(item):
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        return any(item.get_closest_marker(name) and backend not in (None, *kept) for name, kept in ONLY_ON.items())

    config.hook.pytest_deselected(items=list(filter(is_repetition, items)))
    items[:] = sorted((item for item in items if not is_repetition(item)), key=turn_of)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """With several workers, a test marked `alone` has the machine to itself."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    shared_folder = Path(item.config.option.basetemp).parent
    with open(shared_folder / "queue.lock", "w") as queue, open(shared_folder / "machine.lock", "w") as machine:
        fcntl.flock(queue, fcntl.LOCK_EX)  # Without it, a run of short tests could keep a waiting one out for good.
        fcntl.flock(machine, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(machine, fcntl.LOCK_UN)  # A process that the test forked may still hold the descriptor.


@pytest.fixture(scope="session")
def box():
    """The default interpreter, with short timeouts allowed. tests/behaviour has its own, for each backend."""
    with kernelexec.Interpreter(runtime="bubblewrap", min_timeout=0.1) as interpreter:
        interpreter.warm()
        yield interpreter


@pytest.fixture(scope="session")
def server():
    with serving("--min-timeout", "0.1", token=secrets.token_hex(16)) as running:
        yield running


@pytest.fixture(scope="session", params=["bubblewrap", "http", "docker", "podman", "gvisor"])
def backend(request):
    if request.param not in ("bubblewrap", "http") and not engine_is_there(request.param):
        pytest.skip(f"no {request.param} engine answers here; .ci/run starts one")
    return request.param


@pytest.fixture(scope="session")
def any_box(backend, request):
    if backend == "http":
        server = request.getfixturevalue("server")
        interpreter = kernelexec.connect(server.url, token=server.token)
    else:
        slow = {"timeout": 600, "spares": 0} if request.config.option.emulated else {}
        interpreter = kernelexec.Interpreter(runtime=backend, min_timeout=0.1, **slow)
    with interpreter:
        interpreter.warm()
        yield interpreter


@pytest.fixture
def local_box(any_box, backend):
    if backend == "http":
        pytest.skip("a request cannot loosen the server's settings")
    return any_box


@pytest.fixture(params=["python", "r", "bash"])
def language(request):
    return request.param
