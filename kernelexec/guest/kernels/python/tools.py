"""The host's tools, as functions of the Python kernel.

With no event loop running, a call returns its value. Under a loop it returns a coroutine, and the call
is made even if nothing awaits it.

On the wire, a call is the line `NAME JSON`, and its answer `ok JSON` or `error MESSAGE`.
"""

import asyncio
import contextlib
import json
import os
import socket
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any

from .patches import standard_library

_READ_SIZE = 1 << 16
STUBS: dict[str, Callable[..., Any]] = {}
_idle_connections: list[socket.socket] = []
_slots: weakref.WeakKeyDictionary[Any, asyncio.Semaphore] = weakref.WeakKeyDictionary()
_unstarted: "weakref.WeakKeyDictionary[_Call, None]" = weakref.WeakKeyDictionary()  # In order.
_unheard_errors: list[Exception] = []
os.register_at_fork(after_in_child=_idle_connections.clear)


class ToolError(Exception):
    __module__ = "builtins"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and pandas values.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"A tool takes JSON values, and {type(value).__name__} is not one")


def _request(name: str, positional: tuple[Any, ...], named: dict[str, Any]) -> bytes:
    if len(positional) == 1 and isinstance(positional[0], dict) and not named:
        named = positional[0]
        positional = ()
    arguments = json.dumps([positional, named] if positional else named, default=_plain)
    return f"{name} {arguments}\n".encode()


def _value(answer: bytes | bytearray) -> Any:
    if not answer.endswith(b"\n"):
        raise ToolError("The host closed the connection.")
    status, _, content = answer.partition(b" ")
    if status != b"ok":
        raise ToolError(content.decode().strip())
    return json.loads(content)


@contextlib.contextmanager
def _connection(*, blocking: bool) -> Iterator[socket.socket]:
    try:
        connection = _idle_connections.pop()
    except IndexError:
        connection = socket.create_connection(("127.0.0.1", int(os.environ["KERNELEXEC_TOOL_PORT"])))
    connection.setblocking(blocking)
    try:
        yield connection
    except BaseException:
        connection.close()
        raise
    # The host serves only so many connections, and threads may have opened more.
    if len(_idle_connections) < int(os.environ["KERNELEXEC_TOOL_SLOTS"]):
        _idle_connections.append(connection)
    else:
        connection.close()


def _exchange_blocking(request: bytes) -> bytes:
    with _connection(blocking=True) as connection, connection.makefile("rb") as reader:
        connection.sendall(request)
        return reader.readline()


async def _exchange(request: bytes) -> bytearray:
    loop = asyncio.get_running_loop()
    if loop not in _slots:
        _slots[loop] = asyncio.Semaphore(int(os.environ["KERNELEXEC_TOOL_SLOTS"]))
    async with _slots[loop]:
        with _connection(blocking=False) as connection:
            await loop.sock_sendall(connection, request)
            answer = bytearray()
            while not answer.endswith(b"\n"):
                data = await loop.sock_recv(connection, _READ_SIZE)
                if not data:
                    break
                answer += data
            return answer


class _Call(Coroutine[Any, Any, Any]):
    """A call from under a loop. If it is dropped, or outlasts its cell, without being awaited, it is made then."""

    def __init__(self, name: str, request: bytes) -> None:
        self._name = name
        self._request = request
        self._answer: bytes | None = None
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self.is_due = True
        _unstarted[self] = None

    def __repr__(self) -> str:
        return f"<call to {self._name}: await it to get its value>"

    async def _run(self) -> Any:
        return _value(self._answer or await _exchange(self._request))

    def _started(self) -> Coroutine[Any, Any, Any]:
        self.is_due = False
        self._coroutine = self._coroutine or self._run()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, Any]:
        return self._started().__await__()

    def send(self, value: Any, /) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        return self._started().throw(*error)

    def close(self) -> None:
        self._started().close()

    def make_if_due(self) -> None:
        if self.is_due:
            self.is_due = False
            try:
                self._answer = _exchange_blocking(self._request)
                _value(self._answer)
            except ToolError as error:
                _unheard_errors.append(error)

    __del__ = make_if_due


@contextlib.contextmanager
def making_every_call() -> Iterator[None]:
    """Around a cell. A call that it never awaited is made, and fails the cell if it fails."""
    _unheard_errors.clear()
    try:
        yield
        for call in list(_unstarted):
            call.make_if_due()
        if _unheard_errors:
            raise _unheard_errors[0]
    finally:
        for call in list(_unstarted):  # The cell failed before it came to these.
            call.is_due = False
        _unstarted.clear()


def stub(name: str, description: str) -> Callable[..., Any]:
    def call(*positional: Any, **named: Any) -> Any:
        request = _request(name, positional, named)
        if asyncio._get_running_loop():
            return _Call(name, request)
        return _value(_exchange_blocking(request))

    standard_library.let_asyncio_take_values()
    call.__name__ = call.__qualname__ = name
    call.__doc__ = description
    STUBS[name] = call
    return call
