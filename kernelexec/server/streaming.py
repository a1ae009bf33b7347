"""A running cell's output on its way to a client, which takes the cell with it if it goes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernelexec.api.portal import OnOutput
from kernelexec.common.telemetry import error_name
from kernelexec.errors import KernelExecError
from kernelexec.result import Chunk, Result

_T = TypeVar("_T")
RunCell = Callable[[OnOutput | None], Awaitable[Result]]
Event = Chunk | Result | KernelExecError  # Any number of the first, and then one of the others.
_log = logging.getLogger(__name__)
_QUEUED_EVENTS = 4
_GATHER_SECONDS = 0.05
_LONGEST_TEXT = 128 * 1024  # In JSON it stays below the 1 MiB that a WebSocket client takes by default.
CONNECTION_KEY = "kernelexec.connection"  # In a request's scope under `kernelexec serve`: its `ImpatientProtocol`.


async def unless_client_goes(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """The request's body must have been read."""
    task = asyncio.ensure_future(work)
    disconnection = asyncio.ensure_future(_disconnection(receive))
    try:
        await asyncio.wait([task, disconnection], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        disconnection.cancel()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class RunningCell:
    """It starts at once, and must be closed."""

    def __init__(self, run: RunCell) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue(_QUEUED_EVENTS)
        self._first: asyncio.Future[Event] = asyncio.get_running_loop().create_future()
        self._producer = asyncio.create_task(self._produce(run))

    async def _produce(self, run: RunCell) -> None:
        try:
            last: Event = await run(self._put)
        except KernelExecError as error:
            last = error
        except Exception as error:  # The client is waiting for a last event.
            _log.error("A streamed cell failed with %s", error_name(error))
            last = KernelExecError("The server failed. The cell may have run.")
        await self._put(last)

    async def _put(self, event: Event) -> None:
        if not self._first.done():
            self._first.set_result(event)
        await self._events.put(event)

    async def first_event(self, seconds: float | None = None) -> Event | None:
        """It stays in line. An answer's headers wait for it, so that a refusal still has its own status."""
        await asyncio.wait([self._first], timeout=seconds)
        return self._first.result() if self._first.done() else None

    async def next_event(self) -> Event:
        return await self._events.get()

    async def gathered_events(self) -> AsyncGenerator[Event, None]:
        """Text comes in batches, as from a stock kernel. Clients of one take each message for whole lines."""
        event = await self.next_event()
        while isinstance(event, Chunk):
            if event.kind not in ("stdout", "stderr"):
                yield event
                event = await self.next_event()
                continue
            text, following = await self._gather(event)
            for start in range(0, len(text), _LONGEST_TEXT):
                yield Chunk(text[start : start + _LONGEST_TEXT], event.kind)
            event = await self.next_event() if following is None else following
        yield event

    async def _gather(self, first: Chunk) -> tuple[str, Event | None]:
        """The text, and the event that has ended it, if any. An unfinished line is given a second chance."""
        texts = [str(first)]
        size = len(first)
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    while size < _LONGEST_TEXT:
                        event = await self.next_event()
                        if not (isinstance(event, Chunk) and event.kind == first.kind):
                            return "".join(texts), event
                        texts.append(event)
                        size += len(event)
            if texts[-1].endswith("\n"):
                break
        return "".join(texts), None

    def close(self) -> None:
        """A cell that is still running is cancelled."""
        self._producer.cancel()

    def end_with(self, error: KernelExecError) -> None:
        """Cancel the cell, and have its reader get `error` next."""
        self.close()
        while not self._events.empty():
            self._events.get_nowait()
        self._events.put_nowait(error)


class BreakOffError(Exception):
    """The answer is to end without its proper ending, so that its client does not take it for whole."""


class StreamedResponse(Response):
    """Unlike Starlette's own, it notices that its client has gone even while it has nothing to send.

    It also frees what it was sending at once. Starlette's would leave that in a cycle, for the garbage collector.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        on_end: Callable[[], object] = lambda: None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._pieces = pieces
        self._on_end = on_end
        self.status_code = HTTPStatus.OK
        self.background = None
        self.init_headers({**(headers or {}), "Content-Type": media_type})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_client_goes(receive, self._send_all(send))
        except BreakOffError:
            if CONNECTION_KEY in scope:
                scope[CONNECTION_KEY].hang_up()
                await _disconnection(receive)
        finally:
            self._on_end()

    async def _send_all(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces):
            await send({"type": "http.response.start", "status": int(self.status_code), "headers": self.raw_headers})
            async for piece in self._pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
