"""The caller's side of one node."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from typing import Any, Protocol

from kernelexec.backends.nodes.asking import LinkError
from kernelexec.backends.nodes.tool_relay import ToolRelay
from kernelexec.backends.output_queue import relay
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.telemetry import ignoring
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.result import Listener

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
RESTART_SECONDS = 60  # For a node that was lost to come back, before it counts as broken.


class Link(Protocol):
    """How a node's methods are called."""

    title: str  # Begins a sentence about the node.
    failure: type[KernelExecError]  # What a call raises if the node is lost.

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Cancelling this cancels it on the node too."""

    def may_recover(self, error: LinkError) -> bool:
        """Whether the node can be expected to answer again soon."""

    def kill(self) -> None: ...


class Member:
    def __init__(self, link: Link, name: str | None = None) -> None:
        """`name` goes into the results, if it is another machine's."""
        self.pool_size = 0  # 0 until the node is ready, and again after a failure.
        self.has_left = False
        self.running_calls = 0
        self.open_sessions = 0
        self.failure: Exception | None = None
        self.title = link.title
        self._link = link
        self._name = name
        self._tools = ToolRelay(link.ask)
        self._dropping = BackgroundTasks()
        self._used_at = time.monotonic()
        self._probe: asyncio.Task[None] | None = None
        self._silent_since: float | None = None  # When the first of a run of probes got no answer.

    @property
    def idle_seconds(self) -> float:
        is_in_use = self.running_calls or self.open_sessions or not (self.pool_size or self.failure)
        return 0 if is_in_use else time.monotonic() - self._used_at

    async def invoke(self, session_id: str | None, method: str, /, **arguments: Any) -> Any:
        """Call a method of the node's backend, or of one of its sessions."""
        sent = dict(arguments)  # The original keeps the toolbox alive.
        if "request" in sent:
            sent["request"] = self._tools.lend(sent["request"])
        self.running_calls += 1
        try:
            if sent.get("listener"):
                value = await self._stream(session_id, method, sent, sent.pop("listener"))
            else:
                value = await self._link.ask("invoke", session_id, method, sent, None)
        except LinkError as error:
            raise self._lost(error, in_session=session_id is not None) from error
        finally:
            self.running_calls -= 1
            self._used_at = time.monotonic()
        if isinstance(value, KernelExecError):
            raise value
        if self._name and method in ("call", "run"):
            value.environment["node"] = self._name
        return value

    async def _stream(self, session_id: str | None, method: str, arguments: dict[str, Any], listener: Listener) -> Any:
        stream_id = secrets.token_hex(8)
        invoking = asyncio.ensure_future(self._link.ask("invoke", session_id, method, arguments, stream_id))
        has_ended = False
        try:
            while not has_ended and not (invoking.done() and invoking.exception()):
                chunks, has_ended = await self._link.ask("pull", stream_id)
                await relay(chunks, listener)
            return await invoking
        finally:
            if not invoking.cancel() and not invoking.cancelled():
                invoking.exception()  # The same loss as `pull` has met, so asyncio need not log it.
            if not has_ended:
                self._dropping.start(self._drop_stream(stream_id))

    async def _drop_stream(self, stream_id: str) -> None:
        with ignoring(LinkError, _log, "having a node drop output that has no reader"):
            await self._link.ask("drop_stream", stream_id)

    def _lost(self, error: LinkError, *, in_session: bool) -> KernelExecError:
        self.pool_size = 0
        failed = f"{self.title} failed ({error})."
        _log.info("%s", failed)
        if in_session:
            return ClosedError(f"{failed} The session is lost.")
        return self._link.failure(f"{failed} The cell may have run, and was not sent again.")

    def probe_if_not_ready(self) -> None:
        if not self.pool_size and (self._probe is None or self._probe.done()):
            self._probe = asyncio.create_task(self._wait_until_ready())

    async def _wait_until_ready(self) -> None:
        try:
            answer = await self._link.ask("pool_size")
        except LinkError as error:
            self._silent_since = self._silent_since or time.monotonic()
            if self._link.may_recover(error) and time.monotonic() - self._silent_since < RESTART_SECONDS:
                return  # Calls wait for a later probe.
            answer = self._link.failure(f"{self.title} cannot run kernelexec: {error.__cause__ or error}")
        else:
            self._silent_since = None
        if isinstance(answer, Exception):
            self.failure = answer
            _log.warning("%s", answer)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self.failure = None
            self.pool_size = answer
            self._used_at = time.monotonic()

    async def close(self, seconds: float) -> None:
        """It has so long to close its sandboxes. They end with it in any case."""
        was_ready, self.pool_size, self.has_left = bool(self.pool_size), 0, True
        self._tools.close()
        if self._probe:
            self._probe.cancel()
        try:
            if was_ready:
                await asyncio.wait_for(self.invoke(None, "close"), seconds)
        except (KernelExecError, TimeoutError):
            _log.info("%s did not close, and is killed", self.title)
        finally:
            self._link.kill()
