"""A cell's result or error as an HTTP answer, whole or streamed. A client that goes takes its cell with it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .. import errors
from ..agents.handles import UnknownSessionError
from ..delivery import OnOutput
from ..export.redaction import Redactor
from ..result import Chunk, Result
from .gate import failure
from .policy import ForbiddenError

_T = TypeVar("_T")
_STATUSES: dict[type[Exception], int] = {
    ForbiddenError: 403,
    errors.MissingFileError: 404,
    UnknownSessionError: 404,
    errors.ClosedError: 410,
    errors.InputError: 422,
    errors.PackageError: 422,
    errors.CapacityError: 429,
    errors.KernelExecError: 503,
}
_CLIENT_GONE = 499
_LARGE = 1 << 20


def error_response(_: object, error: Exception) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return failure(status, public.__name__, str(error), {"Retry-After": "1"} if status == 429 else None)


def json_response(value: Any, media_type: str = "application/json") -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type=media_type)


async def _encoded(result: Result) -> bytes:
    def encode() -> bytes:
        data = result.to_dict()
        if result.secrets:
            # The variables that the cell has given away already, so that the client's notebook can leave them out.
            redactor, written = Redactor(result.secrets), [result.outputs, data["details"]["tool_calls"]]
            marked = to_json(redactor.value(written), inf_nan_mode="null")
            new = {
                name
                for name in result.secrets
                if marked.count(tag := f"[env:{name}]".encode()) > to_json(written).count(tag)
            }
            data["details"]["env_shown"] = {name: result.secrets[name] for name in new}
        return to_json(data, inf_nan_mode="null")

    large = sum(len(attachment.data) for attachment in result.attachments) > _LARGE
    return await asyncio.to_thread(encode) if large else encode()


async def _unless_gone(request: Request, work: Awaitable[_T]) -> _T | None:
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        gone.cancel()


async def cell_response(
    request: Request, run: Callable[[OnOutput | None], Awaitable[Result]], *, stream: bool
) -> Response:
    if not stream:
        result = await _unless_gone(request, run(None))
        return (
            Response(await _encoded(result), media_type="application/json")
            if result
            else Response(status_code=_CLIENT_GONE)
        )
    events: asyncio.Queue[tuple[bytes, Any]] = asyncio.Queue(4)

    async def hear(chunk: Chunk) -> None:
        await events.put(
            (
                b"output",
                to_json(
                    {"text": str(chunk), "kind": chunk.kind, "output": chunk.output}, inf_nan_mode="null"
                ),
            )
        )

    async def produce() -> None:
        try:
            await events.put((b"result", await _encoded(await run(hear))))
        except errors.KernelExecError as error:
            await events.put((b"error", error_response(None, error)))

    async def send(name: bytes, data: Any) -> AsyncIterator[bytes]:
        while True:
            yield b"event: %b\ndata: %b\n\n" % (name, data.body if name == b"error" else data)
            if name != b"output":
                return
            name, data = await events.get()

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(asyncio.create_task(produce()).cancel)
        # The headers wait for the first event, so that a refusal still has its own status.
        first = await _unless_gone(request, events.get())
        if first is None or first[0] == b"error":
            return first[1] if first else Response(status_code=_CLIENT_GONE)
        return _Events(send(*first), cleanup.pop_all())


class _Events(StreamingResponse):
    def __init__(self, events: AsyncIterator[bytes], cleanup: contextlib.ExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # Starlette notices a closed connection only when it next writes, and a silent cell gives it nothing to.
        with self._cleanup:
            await _unless_gone(Request(scope, receive), self.stream_response(send))
