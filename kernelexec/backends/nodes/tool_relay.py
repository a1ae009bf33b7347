"""A tool runs in the caller's process, wherever the sandbox is. A node gathers the calls for it to fetch."""

from __future__ import annotations

import asyncio
import itertools
import logging
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

from kernelexec.backends.protocol import SandboxRequest
from kernelexec.common.tasks import BackgroundTasks, detached_task
from kernelexec.common.telemetry import ignoring
from kernelexec.errors import KernelExecError
from kernelexec.execution.tool_calls import reason_for
from kernelexec.execution.toolbox import Toolbox, ToolRefusedError

_log = logging.getLogger(__name__)
_POLL_SECONDS = 30


class _Call(NamedTuple):
    toolbox: int
    name: str
    arguments: bytes


News = list[tuple[int, _Call | None]]  # Calls by their numbers. None withdraws one.


class RelayedToolbox(Toolbox):
    """Stands for the caller's toolbox on a node."""

    mailbox: ToolMailbox

    def __init__(self, key: int, descriptions: dict[str, str]) -> None:
        super().__init__({})
        self.descriptions = descriptions
        self._key = key

    async def call(self, name: str, text: bytes) -> bytes:
        return await self.mailbox.ask(_Call(self._key, name, text))


class ToolMailbox:
    """The node's side."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[bytes | str]] = {}
        self._news: News = []
        self._has_news = asyncio.Event()

    async def ask(self, call: _Call) -> bytes:
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._post(number, call)
        try:
            answer = await self._answers[number]
        except asyncio.CancelledError:
            self._post(number, None)
            raise
        finally:
            del self._answers[number]
        if isinstance(answer, str):
            raise ToolRefusedError(answer)
        return answer

    def _post(self, number: int, call: _Call | None) -> None:
        self._news.append((number, call))
        self._has_news.set()

    async def fetch(self) -> News:
        with ignoring(TimeoutError, _log, "waiting for tool calls"):
            await asyncio.wait_for(self._has_news.wait(), _POLL_SECONDS)
        self._has_news.clear()
        news, self._news = self._news, []
        return news

    def deliver(self, number: int, answer: bytes | str) -> None:
        """Text is the reason for a failure."""
        if number in self._answers and not self._answers[number].done():
            self._answers[number].set_result(answer)


class ToolRelay:
    """The caller's side. `ask` calls a method of the node."""

    def __init__(self, ask: Callable[..., Awaitable[Any]]) -> None:
        self._ask = ask
        self._keys = itertools.count()
        self._toolboxes: weakref.WeakValueDictionary[int, Toolbox] = weakref.WeakValueDictionary()
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()
        self._fetching: asyncio.Task[None] | None = None

    def lend(self, request: SandboxRequest) -> SandboxRequest:
        """The request as the node gets it. Its tools answer for as long as the caller keeps the toolbox."""
        if request.toolbox is None:
            return request
        key = next(self._keys)
        self._toolboxes[key] = request.toolbox
        if self._fetching is None or self._fetching.done():
            self._fetching = detached_task(self._fetch())
        return replace(request, toolbox=RelayedToolbox(key, request.toolbox.descriptions))

    async def _fetch(self) -> None:
        with ignoring(KernelExecError, _log, "fetching tool calls from a node"):
            while self._toolboxes:
                for number, call in await self._ask("fetch_tool_calls"):
                    if call:
                        self._answering[number] = self._tasks.start(self._answer(number, call))
                    elif number in self._answering:
                        self._answering.pop(number).cancel()

    async def _answer(self, number: int, call: _Call) -> None:
        answer: bytes | str
        try:
            answer = await self._toolboxes[call.toolbox].call(call.name, call.arguments)
        except Exception as error:
            answer = reason_for(call.name, error)
        self._answering.pop(number, None)
        with ignoring(KernelExecError, _log, "answering a node's tool call"):
            await self._ask("answer_tool_call", number, answer)

    def close(self) -> None:
        self._tasks.cancel()
        if self._fetching:
            self._fetching.cancel()
