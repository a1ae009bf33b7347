"""Drops a client that stops reading, or never finishes its request. uvicorn has a limit for neither."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kernelexec.common.sizes import KIB
from kernelexec.server.streaming import CONNECTION_KEY

PATIENCE_SECONDS = 30.0
_SLOW_READER_SECONDS = 24 * 3600
_SLOW_READERS_GRACE_SECONDS = 15  # Once the server is stopping.
_SLOWEST_BYTES_A_SECOND = 8 * KIB
_log = logging.getLogger(__name__)


class ImpatientProtocol(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _deadline = 0.0
    _has_slow_reader = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drop_if_unread_for(PATIENCE_SECONDS)
        self._start_waiting()

    def _drop_if_unread_for(self, seconds: float) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT") and not self.transport.is_closing():
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))

    def hang_up(self) -> None:
        self.transport.close()

    def close_after_answer(self) -> None:
        """Unless the answer has begun. The body must have come, or a client that still sends it would be reset."""
        self.cycle.default_headers = [*self.cycle.default_headers, (b"connection", b"close")]

    def wait_as_after_an_answer(self) -> None:
        self._stop_waiting()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def wait_for_slow_reader(self) -> None:
        """For this one answer."""
        self._has_slow_reader = True
        self._drop_if_unread_for(_SLOW_READER_SECONDS)

    def timeout_keep_alive_handler(self) -> None:
        """Linux soon gives up on what a closed socket has not sent."""
        if self._has_slow_reader:
            self.timeout_keep_alive_task = self.loop.call_later(_SLOW_READER_SECONDS, self.transport.close)
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        if self._has_slow_reader:
            self.loop.call_later(_SLOW_READERS_GRACE_SECONDS, self.transport.abort)
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)[CONNECTION_KEY] = self
        if self._has_slow_reader:
            self._has_slow_reader = False
            self._drop_if_unread_for(PATIENCE_SECONDS)
        if self._timer is None:
            self._start_waiting()

    def on_body(self, body: bytes) -> None:
        """A body that keeps coming earns time, but can save none up."""
        earned = len(body) / _SLOWEST_BYTES_A_SECOND
        self._deadline = min(self._deadline + earned, time.monotonic() + PATIENCE_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._stop_waiting()
        super().on_message_complete()

    def _start_waiting(self) -> None:
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._check)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        seconds_left = self._deadline - time.monotonic()
        if self.flow.read_paused:  # It is the server that is holding the request up.
            self._start_waiting()
        elif seconds_left > 0:
            self._timer = self.loop.call_later(seconds_left, self._check)
        else:
            _log.info("Limit reached: a client did not finish its request, and is dropped")
            self.transport.abort()
