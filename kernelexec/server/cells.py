"""A cell's result or error as an HTTP answer, whole or streamed. A client that goes takes its cell with it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from starlette.requests import Request
from starlette.responses import Response

from kernelexec.common.pieces import Body, InBase64
from kernelexec.errors import KernelExecError
from kernelexec.result import Chunk, Result
from kernelexec.server.bodies import as_json, body_response, result_parts
from kernelexec.server.errors import CLIENT_GONE, response_for
from kernelexec.server.streaming import RunCell, RunningCell, StreamedResponse, unless_client_goes

_FEW_ATTACHMENTS = 20
_EVENTS_TYPE = "text/event-stream; charset=utf-8"
_UNBUFFERED = {"X-Accel-Buffering": "no"}  # For nginx.


async def _parts_of(result: Result) -> list[bytes | InBase64]:
    is_small = len(result.attachments) <= _FEW_ATTACHMENTS and all("data" not in output for output in result.outputs)
    return result_parts(result) if is_small else await asyncio.to_thread(result_parts, result)


async def cell_response(request: Request, run: RunCell, *, stream: bool) -> Response:
    if stream:
        return await _streamed_response(request, run)
    result = await unless_client_goes(request.receive, run(None))
    if result is None:
        return Response(status_code=CLIENT_GONE)
    return body_response(Body(*await _parts_of(result)), "application/json")


async def _streamed_response(request: Request, run: RunCell) -> Response:
    with contextlib.ExitStack() as unless_streamed:
        cell = unless_streamed.enter_context(contextlib.closing(RunningCell(run)))
        first = await unless_client_goes(request.receive, cell.first_event())
        if first is None:
            return Response(status_code=CLIENT_GONE)
        if isinstance(first, KernelExecError):
            return response_for(first)
        unless_streamed.pop_all()
    return StreamedResponse(_server_sent(cell), _EVENTS_TYPE, on_end=cell.close, headers=_UNBUFFERED)


async def _server_sent(cell: RunningCell) -> AsyncGenerator[bytes, None]:
    """JSON has no line break, so each event's data is one line. The client of kernelexec 0.1 cannot read a ping."""
    event = await cell.next_event()
    while isinstance(event, Chunk):
        yield _frame(b"output", as_json({"text": str(event), "kind": event.kind, "output": event.output}))
        event = await cell.next_event()
    if isinstance(event, Result):
        async for piece in Body(b"event: result\ndata: ", *await _parts_of(event), b"\n\n").pieces():
            yield piece
    else:
        yield _frame(b"error", bytes(response_for(event).body))


def _frame(name: bytes, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, data)
