"""A client's connection in a front. Between two requests, it can move to the server."""

from __future__ import annotations

import logging
import socket
from typing import Any

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name
from kernelexec.server.connections import ImpatientProtocol
from kernelexec.server.fronts.heads import NotACallError, size_of_call
from kernelexec.server.fronts.passage import send_connection

_log = logging.getLogger(__name__)
# One front may accept a whole burst of connections. As their clients connect again, they spread out.
_REQUESTS_A_CONNECTION = 32
_HEAD_SECONDS = 5  # Then the connection moves, and the server waits for its client.
_MOST_UNPARSED = 64 * KIB
_FLUSH_SECONDS = 0.01


class FrontProtocol(ImpatientProtocol):
    """The parser is given one call at a time, so nothing of a request is lost by a move."""

    def __init__(self, passage: socket.socket, **for_uvicorn: Any) -> None:
        super().__init__(**for_uvicorn)
        self._passage = passage
        self._unparsed = bytearray()
        self._rest_of_request = 0
        self._is_answering = False
        self._is_leaving = False
        self._requests = 0
        self._move_timer = self.loop.call_later(_HEAD_SECONDS, self._move)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed += data
        self._go_on()

    def _go_on(self) -> None:
        if self.transport.is_closing():
            return
        if self._is_between_requests:
            self._begin_request()
        if self._rest_of_request and self._unparsed:
            part = bytes(self._unparsed[: self._rest_of_request])
            del self._unparsed[: len(part)]
            self._rest_of_request -= len(part)
            super().data_received(part)
            if self._is_between_requests:  # It was refused before all of its body had come.
                self._go_on()
        if len(self._unparsed) > _MOST_UNPARSED and not self.transport.is_closing():
            self.flow.pause_reading()

    @property
    def _is_between_requests(self) -> bool:
        return not (self._rest_of_request or self._is_answering)

    def _begin_request(self) -> None:
        self._unset_keepalive_if_required()
        try:
            size = size_of_call(self._unparsed)
        except NotACallError:
            size, self._is_leaving = None, True
        if self._is_leaving:
            self._move()
        elif size:
            self._move_timer.cancel()
            self._rest_of_request = size
            self._is_answering = True
        elif self._move_timer.cancelled():
            self._move_timer = self.loop.call_later(_HEAD_SECONDS, self._move)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._requests += 1
        if self._requests >= _REQUESTS_A_CONNECTION:
            self.close_after_answer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._is_answering = False
        self._go_on()

    def shutdown(self) -> None:
        """The server may be going on, so a client that is between requests is not hung up on."""
        self._is_leaving = True
        if self._is_between_requests:
            self._move()
        elif not self._rest_of_request:
            self.close_after_answer()

    def _move(self) -> None:
        self._is_leaving = True
        self._move_timer.cancel()
        if self.transport.is_closing():
            return
        if self.transport.get_write_buffer_size():  # The last answer must go first.
            self._move_timer = self.loop.call_later(_FLUSH_SECONDS, self._move)
            return
        try:
            send_connection(self._passage, self.transport.get_extra_info("socket").fileno(), bytes(self._unparsed))
        except OSError as error:
            _log.warning("A connection could not be passed to the server: %s", error_name(error))
        self.transport.close()  # Only this process's descriptor.

    def connection_lost(self, exc: Exception | None) -> None:
        self._move_timer.cancel()
        super().connection_lost(exc)
