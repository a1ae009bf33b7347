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
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    variables = {**os.environ, "PWD": order["folder"], **order["env"]}
    try:
        os.execvpe(order["words"][0], order["words"], variables)
    except OSError as error:
        raise OSError(error.errno, error.strerror, order["words"][0]) from None
