"""The RPCs of `commands`."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any

import pybase64
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.backends.commands import CommandOutput, Order
from kernelexec.common.reading import from_base64
from kernelexec.errors import ClosedError, InputError, KernelExecError
from kernelexec.server.bodies import json_response
from kernelexec.server.e2b import rpc
from kernelexec.server.e2b.file_routes import absolute
from kernelexec.server.e2b.models import HOME
from kernelexec.server.e2b.processes import DeadlineError, Follower, Process
from kernelexec.server.e2b.sandbox import sandbox_of
from kernelexec.server.streaming import CONNECTION_KEY, StreamedResponse
from kernelexec.server.wire_protocol import parsed, unsupported

_KEEP_ALIVE_SECONDS, _KILL_SECONDS = 30, 2
_MAY_TIDY_UP = {"SIGNAL_SIGTERM": True, 15: True, "SIGNAL_SIGKILL": False, 9: False}
_LONGEST_START = 1024 * 1024


class _Config(BaseModel):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Start(BaseModel):
    process: _Config
    stdin: bool = True  # SDKs from before this field expect one.
    tag: str | None = None
    pty: Any = None


class _Selector(BaseModel):
    pid: int | None = None
    tag: str | None = None


class _Input(BaseModel):
    stdin: str = ""
    pty: str | None = None

    def decoded(self) -> bytes:
        if self.pty is not None:
            raise unsupported("terminals")
        return from_base64(self.stdin, "stdin")


class _AboutProcess(BaseModel):
    process: _Selector = _Selector()
    input: _Input = _Input()
    signal: str | int | None = None


class _InputEvent(BaseModel):
    start: _AboutProcess | None = None
    data: _AboutProcess | None = None


def _find(request: Request, selector: _Selector) -> Process:
    for process in sandbox_of(request).processes:
        if selector.pid == process.pid or (selector.tag and selector.tag == process.described["tag"]):
            return process
    raise HTTPException(HTTPStatus.NOT_FOUND, f"process with pid {selector.pid} not found")


async def _first_message(request: Request) -> bytes:
    return next(rpc.messages_in(await request.body()), b"")


def _deadline_seconds(request: Request) -> float | None:
    milliseconds = request.headers.get("connect-timeout-ms", "")
    return int(milliseconds[:12]) / 1000 or None if milliseconds.isascii() and milliseconds.isdigit() else None


async def _start(request: Request) -> Response:
    message = await _first_message(request)
    if len(message) > _LONGEST_START:
        raise InputError("The command and its variables are over 1 MiB. Pass data in a file.")
    body = parsed(_Start, message)
    if body.pty is not None:
        raise unsupported("terminals")
    config = body.process
    order = Order([config.cmd, *config.args], absolute(config.cwd or HOME), config.envs, has_stdin=body.stdin)
    described = {"config": config.model_dump(exclude_none=True), "tag": body.tag}
    return _following(request, await sandbox_of(request).processes.start(order, described, _deadline_seconds(request)))


async def _connect(request: Request) -> Response:
    return _following(request, _find(request, parsed(_AboutProcess, await _first_message(request)).process))


def _following(request: Request, process: Process) -> Response:
    if CONNECTION_KEY in request.scope:  # The blocking SDK reads nothing of a background command until `wait`.
        request.scope[CONNECTION_KEY].wait_for_slow_reader()
    follower = process.follow()
    return StreamedResponse(_frames(process, follower), rpc.STREAM_TYPE, lambda: process.unfollow(follower))


def _event(kind: str, content: dict[str, Any]) -> bytes:
    return rpc.frame({"event": {kind: content}})


async def _frames(process: Process, follower: Follower) -> AsyncGenerator[bytes, None]:
    yield _event("start", {"pid": process.pid})
    while True:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                event = await follower.take()
        except TimeoutError:
            yield _event("keepalive", {})
            continue
        if isinstance(event, KernelExecError):
            yield rpc.last_frame(_status_of_break(event), str(event))
            return
        yield _output_frames(event)
        if event.exit_code is not None:
            return


def _status_of_break(error: KernelExecError) -> int:
    if isinstance(error, DeadlineError):
        return HTTPStatus.GATEWAY_TIMEOUT
    return HTTPStatus.BAD_GATEWAY if isinstance(error, ClosedError) else HTTPStatus.INTERNAL_SERVER_ERROR


def _output_frames(output: CommandOutput) -> bytes:
    streams = {"stdout": output.stdout, "stderr": output.stderr}
    frames = [_event("data", {name: pybase64.b64encode_as_string(data)}) for name, data in streams.items() if data]
    if output.exit_code is not None:
        frames += [_event("end", _ending(output.exit_code)), rpc.last_frame()]
    return b"".join(frames)


def _ending(exit_code: int) -> dict[str, Any]:
    if -signal.NSIG < exit_code < 0:
        status = f"signal: {(signal.strsignal(-exit_code) or str(-exit_code)).lower()}"
        return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {exit_code % 256}"
    return {"exitCode": exit_code % 256, "exited": True, "status": status, **({"error": status} if exit_code else {})}


async def _list(request: Request) -> Response:
    return json_response({"processes": [process.described for process in sandbox_of(request).processes]})


async def _send_input(request: Request) -> Response:
    body = parsed(_AboutProcess, await request.body())
    await _find(request, body.process).write(body.input.decoded())
    return json_response({})


async def _stream_input(request: Request) -> Response:
    """It begins once the whole stream has come, like any other body."""
    process = None
    for message in rpc.messages_in(await request.body()):
        event = parsed(_InputEvent, message)
        process = _find(request, event.start.process) if event.start else process
        if event.data and process is None:
            raise InputError("Bad request: the stream of input does not start by naming a process.")
        if event.data and process:
            await process.write(event.data.input.decoded())
        await asyncio.sleep(0)  # There may be a great many.
    return Response(rpc.frame({}) + rpc.last_frame(), media_type=rpc.STREAM_TYPE)


async def _close_stdin(request: Request) -> Response:
    await _find(request, parsed(_AboutProcess, await request.body()).process).write(b"", is_last=True)
    return json_response({})


async def _send_signal(request: Request) -> Response:
    body = parsed(_AboutProcess, await request.body())
    if body.signal not in _MAY_TIDY_UP:
        raise unsupported("any signal but SIGTERM and SIGKILL")
    process = _find(request, body.process)
    await process.signal(may_tidy_up=_MAY_TIDY_UP[body.signal])
    if not _MAY_TIDY_UP[body.signal]:  # So that it is in no list that follows.
        await process.wait_for_end(_KILL_SECONDS)
    return json_response({})


ROUTES = [
    Route(f"/process.Process/{name}", answer, methods=["POST"])
    for name, answer in {
        "Start": _start,
        "Connect": _connect,
        "List": _list,
        "SendInput": _send_input,
        "StreamInput": _stream_input,
        "CloseStdin": _close_stdin,
        "SendSignal": _send_signal,
    }.items()
]
