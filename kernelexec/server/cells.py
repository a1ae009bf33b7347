"""A cell's result or error as an HTTP answer, whole or streamed. A client that goes takes its cell with it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from pydantic_core import to_json
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import Response

from kernelexec.api.portal import OnOutput
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import error_name
from kernelexec.errors import KernelExecError
from kernelexec.export.redaction import Redactor
from kernelexec.result import Chunk, Result
from kernelexec.server.errors import CLIENT_GONE, response_for

_T = TypeVar("_T")
RunCell = Callable[[OnOutput | None], Awaitable[Result]]
_Event = Chunk | Result | KernelExecError  # Any number of the first, and then one of the others.
_log = logging.getLogger(__name__)
_LARGE_RESULT = MIB
_QUEUED_EVENTS = 4


def json_response(value: Any) -> Response:
    return Response(_json(value), media_type="application/json")


def _json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _encode(result: Result) -> bytes:
    data = result.to_dict()
    if result.secrets:
        data["details"]["env_shown"] = _secrets_shown(result.secrets, [result.outputs, data["details"]["tool_calls"]])
    return _json(data)


def _secrets_shown(secrets: dict[str, str], written: Any) -> dict[str, str]:
    """The variables that the cell has given away already, so that the client's notebook can leave them out."""
    before = _json(written)
    after = _json(Redactor(secrets).value(written))
    marks = {name: f"[env:{name}]".encode() for name in secrets}
    return {name: secrets[name] for name, mark in marks.items() if after.count(mark) > before.count(mark)}


async def _encoded(result: Result) -> bytes:
    is_large = sum(len(attachment.data) for attachment in result.attachments) > _LARGE_RESULT
    return await asyncio.to_thread(_encode, result) if is_large else _encode(result)


async def _unless_client_goes(request: Request, work: Awaitable[_T]) -> _T | None:
    task = asyncio.ensure_future(work)
    disconnection = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnection], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        disconnection.cancel()


async def cell_response(request: Request, run: RunCell, *, stream: bool) -> Response:
    if stream:
        return await _streamed_response(request, run)
    result = await _unless_client_goes(request, run(None))
    if result is None:
        return Response(status_code=CLIENT_GONE)
    return Response(await _encoded(result), media_type="application/json")


async def _streamed_response(request: Request, run: RunCell) -> Response:
    events: asyncio.Queue[_Event] = asyncio.Queue(_QUEUED_EVENTS)
    producer = asyncio.create_task(_produce(run, events))
    try:
        # The headers wait for the first event, so that a refusal still has its own status.
        first = await _unless_client_goes(request, events.get())
    except BaseException:
        producer.cancel()
        raise
    if first is None:
        producer.cancel()
        return Response(status_code=CLIENT_GONE)
    if isinstance(first, KernelExecError):
        return response_for(first)
    return _CellEvents(_server_sent(first, events), producer)


async def _produce(run: RunCell, events: asyncio.Queue[_Event]) -> None:
    try:
        last: _Event = await run(events.put)
    except KernelExecError as error:
        last = error
    except Exception as error:  # The client is waiting for a last event.
        _log.error("A streamed cell failed with %s", error_name(error))
        last = KernelExecError("The server failed. The cell may have run.")
    await events.put(last)


async def _server_sent(event: _Event, later_events: asyncio.Queue[_Event]) -> AsyncIterator[ServerSentEvent]:
    while isinstance(event, Chunk):
        yield _frame("output", _json({"text": str(event), "kind": event.kind, "output": event.output}))
        event = await later_events.get()
    if isinstance(event, Result):
        yield _frame("result", await _encoded(event))
    else:
        yield _frame("error", bytes(response_for(event).body))


def _frame(name: str, data: bytes) -> ServerSentEvent:
    return ServerSentEvent(data.decode(), event=name, sep="\n")


class _CellEvents(EventSourceResponse):
    """The cell is cancelled when the response ends, however it ends."""

    def __init__(self, events: AsyncIterator[ServerSentEvent], producer: asyncio.Task[None]) -> None:
        # The client of kernelexec 0.1 cannot read a ping. A server that is stopping lets its cells finish.
        super().__init__(events, ping=0, shutdown_grace_period=math.inf)
        self._producer = producer

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._producer.cancel()
