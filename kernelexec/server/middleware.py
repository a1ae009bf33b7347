"""What every request passes through: the token, the limits on its body, safe headers, and the log."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from http import HTTPMethod, HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Message, Receive, Scope, Send

from kernelexec.common.telemetry import id_of_secret
from kernelexec.server.errors import CLIENT_GONE
from kernelexec.server.native import HEALTH_PATH
from kernelexec.server.request_bodies import Expected, read_body
from kernelexec.server.request_memory import RESERVATION_KEY, ParkOne, RequestMemory, Reservation
from kernelexec.server.service import SERVICE_KEY
from kernelexec.server.wire_protocol import WireProtocol

_log = logging.getLogger("kernelexec.server.requests")
OPERATOR = "operator"  # The name of the tenant that has the server's own token.
# Whatever a cell wrote, no browser is to run or render it.
_SAFE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox; default-src 'none'"),
    (b"cache-control", b"no-store"),
]
_HANDSHAKE_STATUSES = {"websocket.accept": HTTPStatus.SWITCHING_PROTOCOLS, "websocket.close": HTTPStatus.FORBIDDEN}


class RequestGuard:
    def __init__(
        self,
        protocols: Sequence[WireProtocol],
        max_body: int,
        on_status: Callable[[int], None],
        park_one: ParkOne | None = None,
    ) -> None:
        """The last of `protocols` claims any request, and has the application's lifespan."""
        self._protocols = protocols
        self.max_body = max_body
        self._on_status = on_status
        self._memory = RequestMemory(park_one)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._protocols[-1].app(scope, receive, send)
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        connection = HTTPConnection(scope)
        protocol = next(protocol for protocol in self._protocols if protocol.claims(connection))
        status: int | None = None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if "status" in message:
                message["headers"] = [*message.get("headers", ()), *_SAFE_HEADERS]
            if status is None:
                status = int(message.get("status") or _HANDSHAKE_STATUSES[message["type"]])
                self._on_status(status)
            await send(message)

        reservation = scope[RESERVATION_KEY] = Reservation(self._memory)
        try:
            app = protocol.app
            try:
                scope[SERVICE_KEY] = protocol.admit(connection)
                if scope["type"] == "http" and not protocol.bounds_own_body(connection):
                    expected = self._expected_body(protocol, connection)
                    body = await read_body(Request(scope, receive), expected, reservation)
                    receive = _after({"type": "http.request", "body": body}, receive)
            except ClientDisconnect:
                return
            except HTTPException as error:
                is_http = scope["type"] == "http"
                app = protocol.failure(connection, error.status_code, error.detail) if is_http else _refuse_socket
            await app(scope, receive, send_with_headers)
        finally:
            reservation.close()
            _log_request(scope, status or CLIENT_GONE, time.perf_counter() - started)

    def _expected_body(self, protocol: WireProtocol, connection: HTTPConnection) -> Expected:
        return Expected(
            size=int(connection.headers.get("content-length", 0)),
            most_bytes=self.max_body if connection.scope[SERVICE_KEY] else 0,
            is_json=not protocol.carries_file(connection),
        )


async def _refuse_socket(_scope: Scope, _receive: Receive, send: Send) -> None:
    await send({"type": "websocket.close"})


def _after(first: Message, receive: Receive) -> Receive:
    waiting = [first]

    async def receive_all() -> Message:
        return waiting.pop() if waiting else await receive()

    return receive_all


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    """By its route's pattern, as the path may hold a session's id or a file's name, and the query a token."""
    fallback = "/mcp" if scope["path"] == "/mcp" else "(no route)"
    route = getattr(scope.get("route"), "path_format", fallback)
    method = scope.get("method", "GET")
    method = method if method in HTTPMethod.__members__ else "(other)"
    secret_id = scope.get("path_params", {}).get("id")
    level = logging.DEBUG if route in (HEALTH_PATH, "/metrics") else logging.INFO  # Monitors ask all day.
    suffix = f" id={id_of_secret(secret_id)}" if secret_id else ""
    service = scope.get(SERVICE_KEY)
    if service and service.tenant.name != OPERATOR:
        suffix += f" tenant={service.tenant.name}"
    _log.log(level, "%s %s: status=%d duration_ms=%.1f%s", method, route, status, seconds * 1000, suffix)
