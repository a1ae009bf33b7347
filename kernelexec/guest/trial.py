"""Finds out which functions a call runs, by running one in a fork of the template that is then thrown away.

Only speed depends on the answer, so a trial that fails just gives a shorter one. No user's code or file takes part.
"""

import faulthandler
import json
import os
import resource
import socket
import struct
import sys
from types import CodeType
from typing import Any, NoReturn

import zmq

from . import linux, supervisor
from .constants import WORKSPACE
from .kernels.base import CellKernel

_LONGEST_SECONDS = 20
_ADDRESS = struct.Struct("P")
_METADATA = {
    "number": 1, "file": ".cell_1", "last": True, "has_stdin": False, "args": [], "script": False, "env": {},
    "table_cells": 0, "imitates_e2b": False, "variables": {}, "tools": {}, "certificates": None,
}  # fmt: skip


def code_run_by_a_call(kernel: CellKernel) -> list[int]:
    """The addresses of the code objects, in the order of their first use."""
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            _record_calls(write_end)  # Not in the template, where it would leave its mark on all code.
            _run_apart(kernel)
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        addresses = pipe.read()
    os.waitpid(child, 0)
    return [address for (address,) in _ADDRESS.iter_unpack(addresses)]


def _record_calls(pipe: int) -> None:
    monitoring = sys.monitoring  # type: ignore[attr-defined]

    def note(code: CodeType, _offset: int) -> object:
        os.write(pipe, _ADDRESS.pack(id(code)))
        return monitoring.DISABLE  # For this code alone.

    monitoring.use_tool_id(monitoring.PROFILER_ID, "trial")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, note)
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)


def _run_apart(kernel: CellKernel) -> None:
    """Whatever it writes or starts ends with it."""
    linux.unshare(linux.NEW_MOUNTS | linux.NEW_PID)
    if os.fork():
        os.wait()
        return
    faulthandler.dump_traceback_later(_LONGEST_SECONDS, exit=True)
    linux.mount_proc("/proc")
    for folder in (WORKSPACE, "/run", "/tmp", "/home/user"):
        linux.mount_tmpfs(folder, "")
    kernel.practise()
    _serve_one_cell(kernel)


def _serve_one_cell(kernel: CellKernel) -> NoReturn:
    context = zmq.Context()
    shell, shell_listener = _host_end(context)
    iopub, iopub_listener = _host_end(context)
    parts: Any = ({"msg_id": "1", "msg_type": "execute_request"}, {}, _METADATA, {"code": kernel.trial_cell})
    shell.send_multipart([b"", b"", *(json.dumps(part).encode() for part in parts)])
    iopub.send(b"")  # Confirms the cell's display.
    shell.send(b"")  # No message, so the kernel ends.
    request: dict[str, Any] = {
        "descriptors": [shell_listener, iopub_listener, linux.memory_file(), linux.memory_file()],
        "token": "trial",
        "env": {},
        "cpus": os.cpu_count(),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "count_processes": False,
        "is_command": False,
        "unforked": False,
    }
    stdout, stderr = (os.open(os.devnull, os.O_WRONLY) for _ in range(2))
    supervisor.become_kernel(stdout, stderr, request, kernel)


def _host_end(context: Any) -> tuple[Any, int]:
    """A socket that is connected to a new listener, and that listener."""
    name = os.urandom(8).hex()
    listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
    end = context.socket(zmq.PAIR)
    end.connect(f"ipc://@{name}")
    return end, listener.detach()
