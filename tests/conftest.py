import os
import secrets

import pytest
from hypothesis import settings
from support import engine_is_there, serving

import kernelexec

settings.register_profile("quick", derandomize=True, max_examples=200, deadline=None, database=None)
settings.load_profile("quick")
for name in [
    name for name in os.environ if name.startswith("KERNELEXEC_") and name != "KERNELEXEC_CACHE_DIR"
]:
    del os.environ[name]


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
        interpreter = kernelexec.Interpreter(runtime=backend, min_timeout=0.1)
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
