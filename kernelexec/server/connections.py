"""Drops a client that stops reading, or never finishes its request. uvicorn has a limit for neither."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kernelexec.common.sizes import KIB
from kernelexec.server.streaming import HANG_UP_KEY

PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_A_SECOND = 8 * KIB
_log = logging.getLogger(__name__)


class ImpatientProtocol(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _deadline = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then ends a connection whose data goes unread.
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(PATIENCE_SECONDS * 1000))
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)[HANG_UP_KEY] = self.transport.close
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
