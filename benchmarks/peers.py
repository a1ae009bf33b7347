"""The peers, each with the standard image's own programs and set up at its best."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from stock import BARE, timed
from support import engine_is_there, package_folder, run_in_image

import kernelexec


def stock(peer, language, code, rounds, readable=None, env=None):
    with tempfile.TemporaryDirectory() as folder:
        shown = {"/run/stock.py": Path(__file__).with_name("stock.py").resolve(), **(readable or {})}
        done = run_in_image(
            ["python", "/run/stock.py", json.dumps([peer, language, code, rounds])], Path(folder), shown, env
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@functools.cache
def _sandlock_folder():
    with kernelexec.Interpreter(spares=0) as box:
        return package_folder(box, "sandlock==0.9.0")


def sandlock(peer, language, code, rounds):
    return stock(peer, language, code, rounds, {"/opt/packages": _sandlock_folder()}, {"PYTHONPATH": "/opt/packages"})


def docker_tag():
    """The image in Docker, or None without an engine."""
    if not (shutil.which("docker") and engine_is_there("docker")):
        return None
    with kernelexec.Interpreter(runtime="docker", spares=0) as box:
        digest = box.run("").environment["image"][-12:]
    listing = ["docker", "images", "--format={{.Repository}}:{{.Tag}}", f"localhost/kernelexec:{digest}*"]
    return subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()[0]


# With the font cache in place, as a cell has it.
_DOCKER_ENV = {
    "PATH": "/usr/bin",
    "LANG": "C.UTF-8",
    "MPLCONFIGDIR": "/usr/share/kernelexec/matplotlib",
    "MPLBACKEND": "agg",
}


def docker_run(tag, language, code, rounds):
    variables = [f"--env={name}={value}" for name, value in _DOCKER_ENV.items()]
    command = ["docker", "run", "--rm", "--network=none", *variables, tag, *BARE[language], code.strip()]
    return timed(lambda: subprocess.run(command, capture_output=True, check=True), rounds)


def llm_sandbox(tag, language, code, rounds):
    from llm_sandbox import SandboxSession

    if language == "bash":
        return None  # It has no Bash.
    container = {
        "stop_signal": "SIGKILL",
        "network_mode": "none",
        "command": ["sleep", "infinity"],
        "environment": _DOCKER_ENV,
    }

    def call():
        with SandboxSession(
            lang=language,
            image=tag,
            keep_template=True,
            skip_environment_setup=True,
            runtime_configs=container,
        ) as session:
            result = session.run(code)
            assert result.exit_code == 0, result.stderr

    return timed(call, rounds)
