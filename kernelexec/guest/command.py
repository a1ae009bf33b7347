"""A process beside the kernels: a program, or one request of file_requests.py.

It has a kernel's two connections. One is its standard input. On the other, the host says what to run in a line of
JSON, and is answered with the pid, or with why it could not start.
"""

import json
import os
import signal
import socket
from typing import Any, NoReturn

from . import file_requests
from .constants import CERTIFICATES


def become(stdin_listener: int, orders_listener: int) -> NoReturn:
    orders = _accepted(orders_listener)
    with orders.makefile("rb") as lines:
        order = json.loads(lines.readline())
    with _accepted(stdin_listener) as stdin:
        if order["has_stdin"]:
            os.dup2(stdin.fileno(), 0)
    _answer(orders, {"pid": os.getpid()})
    if order["file_request"]:
        orders.close()
        file_requests.serve(order["file_request"])
        os._exit(0)
    try:
        _execute(order)  # Which closes the connection, and so tells the host that it has started.
    except (OSError, ValueError) as error:
        _answer(orders, {"error": str(error)})
    os._exit(1)


def _accepted(listener: int) -> socket.socket:
    with socket.socket(fileno=listener) as listening:
        return listening.accept()[0]


def _answer(orders: socket.socket, answer: dict[str, Any]) -> None:
    orders.sendall(json.dumps(answer).encode() + b"\n")


def _execute(order: dict[str, Any]) -> None:
    if order["certificates"] and not os.path.exists(CERTIFICATES):
        draft = f"{CERTIFICATES}.{os.getpid()}"  # Another command may be reading them.
        with open(draft, "w") as file:
            file.write(order["certificates"])
        os.rename(draft, CERTIFICATES)
    os.chdir(order["folder"])
    if order["has_stdin"]:
        _make_stdin_a_pipe()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    variables = {**os.environ, "PWD": order["folder"], **order["env"]}
    try:
        os.execvpe(order["words"][0], order["words"], variables)
    except OSError as error:
        raise OSError(error.errno, error.strerror, order["words"][0]) from None


def _make_stdin_a_pipe() -> None:
    """A socket cannot be opened as /dev/stdin. The copier must be no child that the program could wait for."""
    read_end, write_end = os.pipe()
    middle = os.fork()
    if middle == 0:
        try:
            os.dup2(write_end, 1)
            os.posix_spawn("/usr/bin/cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_CLOSE, 2)])
        finally:
            os._exit(0)
    os.waitpid(middle, 0)
    os.dup2(read_end, 0)
