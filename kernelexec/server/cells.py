"""A cell's result or error as an HTTP answer, whole or streamed. A client that goes takes its cell with it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import Response

from kernelexec.api.portal import OnOutput
from kernelexec.common.telemetry import error_name
from kernelexec.errors import KernelExecError
from kernelexec.result import Chunk, Result
from kernelexec.server.bodies import Body, InBase64, as_json, result_parts
from kernelexec.server.errors import CLIENT_GONE, response_for

_T = TypeVar("_T")
RunCell = Callable[[OnOutput | None], Awaitable[Result]]
_Event = Chunk | Result | KernelExecError  # Any number of the first, and then one of the others.
_log = logging.getLogger(__name__)
_FEW_ATTACHMENTS = 20
_QUEUED_EVENTS = 4


async def _parts_of(result: Result) -> list[bytes | InBase64]:
    is_small = len(result.attachments) <= _FEW_ATTACHMENTS and all("data" not in output for output in result.outputs)
    return result_parts(result) if is_small else await asyncio.to_thread(result_parts, result)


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
    return Body(*await _parts_of(result)).response("application/json")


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


async def _server_sent(event: _Event, later_events: asyncio.Queue[_Event]) -> AsyncIterator[ServerSentEvent | bytes]:
    while isinstance(event, Chunk):
        yield _frame("output", as_json({"text": str(event), "kind": event.kind, "output": event.output}))
        event = await later_events.get()
    if isinstance(event, Result):
        # JSON has no line break, so one event can be sent in pieces.
        async for piece in Body(b"event: result\ndata: ", *await _parts_of(event), b"\n\n").pieces():
            yield piece
    else:
        yield _frame("error", bytes(response_for(event).body))


def _frame(name: str, data: bytes) -> ServerSentEvent:
    return ServerSentEvent(data.decode(), event=name, sep="\n")


class _CellEvents(EventSourceResponse):
    """The cell is cancelled when the response ends, however it ends."""

    def __init__(self, events: AsyncIterator[ServerSentEvent | bytes], producer: asyncio.Task[None]) -> None:
        # The client of kernelexec 0.1 cannot read a ping. A server that is stopping lets its cells finish.
        super().__init__(events, ping=0, shutdown_grace_period=math.inf)
        self._producer = producer

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._producer.cancel()
