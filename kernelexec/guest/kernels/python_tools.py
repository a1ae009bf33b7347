"""The host's tools, as async functions of the Python kernel.

A call is the line `NAME JSON`, and its answer `ok JSON` or `error MESSAGE`.
"""

import asyncio
import json
import os
import socket
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

_MOST_CONNECTIONS = 256
_idle: list[socket.socket] = []
_turns: weakref.WeakKeyDictionary[Any, asyncio.Semaphore] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_idle.clear)


class ToolError(Exception):
    __module__ = "builtins"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and pandas values.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"A tool takes JSON values, and {type(value).__name__} is not one")


async def _exchange(request: bytes) -> bytearray:
    loop = asyncio.get_running_loop()
    if loop not in _turns:
        _turns[loop] = asyncio.Semaphore(min(_MOST_CONNECTIONS, int(os.environ["KERNELEXEC_TOOL_SLOTS"])))
    async with _turns[loop]:
        address = ("127.0.0.1", int(os.environ["KERNELEXEC_TOOL_PORT"]))
        connection = _idle.pop() if _idle else socket.create_connection(address)
        try:
            connection.setblocking(False)
            await loop.sock_sendall(connection, request)
            answer = bytearray()
            while not answer.endswith(b"\n"):
                if not (data := await loop.sock_recv(connection, 1 << 16)):
                    raise ToolError("The host closed the connection.")
                answer += data
        except BaseException:
            connection.close()
            raise
    _idle.append(connection)
    return answer


def stub(name: str, description: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def call(*given: Any, **named: Any) -> Any:
        positional = list(given)
        if len(positional) == 1 and isinstance(positional[0], dict) and not named:
            positional, named = [], given[0]
        arguments = json.dumps([positional, named] if positional else named, default=_plain)
        status, _, answer = (await _exchange(f"{name} {arguments}\n".encode())).partition(b" ")
        if status != b"ok":
            raise ToolError(answer.decode().strip())
        return json.loads(answer)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = description
    return call
