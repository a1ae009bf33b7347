"""Helpers that several test files use."""

import contextlib
import functools
import http.server
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import psutil

from kernelexec.config import load_settings
from kernelexec.images.packages import digest_of
from kernelexec.images.program import Program
from kernelexec.images.spec import load_spec
from kernelexec.images.store import open_image
from kernelexec.sandbox.bubblewrap.programs import run_program
from kernelexec.sandbox.environment import base_environment

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "kernelexec"]
CASES = tomllib.loads((ROOT / "tests/behaviour/cases.toml").read_text())["case"]
PNG = b"\x89PNG\r\n\x1a\n"


def cli(*words, **options):
    options.setdefault("text", True)
    return subprocess.run([*CLI, *map(str, words)], capture_output=True, timeout=500, **options)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value


def processes_with(marker):
    """The machine's processes that have `marker` as a word of their command line."""
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


def run_in_image(command, folder, readable=None, env=None):
    """Run a plain program of the standard image in `folder`, with no kernelexec inside."""
    settings = load_settings()
    image = open_image(load_spec("standard"), settings.cache_dir, None, run_program)
    with image.in_use, tempfile.TemporaryDirectory() as results:
        prepare = "mkdir -p ~/.cache; cp -r /usr/share/kernelexec/matplotlib ~/.cache; cd /work"
        shell = [
            "env",
            "--default-signal",  # A shell starts its background jobs, such as pytest may be, with SIGINT ignored.
            "bash",
            "-c",
            f'{prepare}; set -o pipefail; "$@" 2>/results/stderr | cat >/results/stdout',
            "-",
            *command,
        ]
        writable = {"/work": folder, "/results": Path(results)}
        code, _ = run_program(
            Program(image.root, shell, readable or {}, writable, base_environment(settings.cpus) | (env or {}))
        )
        stdout, stderr = (Path(results, name).read_bytes().decode(errors="replace") for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(command, code, stdout, stderr)


def package_folder(box, requirement):
    """Where `box` has installed a requirement, for a plain program to use too."""
    record = box.run("", packages=[requirement]).environment
    name = f"set-{digest_of(tuple(record['packages']))}"
    return load_settings().cache_dir / "images" / record["image"] / "packages" / name


@functools.cache
def engine_is_there(name):
    from kernelexec.sandbox.containers.engine import find_engine

    return find_engine(name) is not None


@dataclass
class Server:
    url: str
    token: str
    process: subprocess.Popen
    log: Path


@contextlib.contextmanager
def serving(*words, token, wrapper=()):
    env = os.environ | ({"KERNELEXEC_TOKEN": token} if token else {})
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen([*wrapper, *CLI, "serve", "--port", "0", *map(str, words)], stderr=file, env=env)
        try:
            eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 400)
            found = re.search(r"Serving on (\S+)", log.read_text())
            assert found, log.read_text()
            yield Server(found[1], token, process, log)
        finally:
            process.terminate()
            process.wait(60)


@contextlib.contextmanager
def web_server(handler, context=None):
    """A server on loopback. It yields its port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def pid_in_namespace(process):
    """Its pid as it sees it, and how many pid namespaces it is in."""
    pids = re.findall(r"NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())[0].split()
    return int(pids[-1]), len(pids)


def role_of(process):
    """Of a process beneath a bubblewrap runtime: "launcher", "template", "pid 1", "kernel", or None for any other."""
    pid, depth = pid_in_namespace(process)
    depth -= pid_in_namespace(psutil.Process())[1]
    command = " ".join(process.cmdline())
    if depth == 3:
        return "pid 1" if pid == 1 else "kernel" if "template import" in command else None
    if depth == 2 and pid == 1:
        return "launcher"
    if depth == 2 and "template import" in command:  # A supervisor is a template's fork, perhaps an orphaned one.
        mounts = {os.readlink(f"/proc/{each.pid}/ns/mnt") for each in (process, process.parent())}
        return "template" if role_of(process.parent()) == "launcher" and len(mounts) == 1 else None
    return None
