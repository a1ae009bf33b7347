"""What every request passes through: the token, the limit on its size, safe headers, and the log."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from http import HTTPMethod, HTTPStatus

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelexec.common.json_cost import structure_cost
from kernelexec.common.sizes import KIB, MIB, size_text
from kernelexec.common.telemetry import id_of_secret
from kernelexec.server.errors import CLIENT_GONE, failure
from kernelexec.server.service import SERVICE_KEY, Service
from kernelexec.server.tenants import key_of_token

_log = logging.getLogger("kernelexec.server.requests")
_OPEN_PATH = "/health"
RESUME_PATH = "/v1/resume"  # Its limit is max_snapshot_bytes, and its body goes to disk.
OPERATOR = "operator"  # The name of the tenant that has the server's own token.
_SMALL_BODY = 64 * KIB
_MOST_STRUCTURE_BYTES = 32 * MIB  # Enough to name 100,000 files.
# Whatever a cell wrote, no browser is to run or render it.
_SAFE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox; default-src 'none'"),
    (b"cache-control", b"no-store"),
]


class RequestGuard:
    def __init__(
        self, app: ASGIApp, services: Sequence[Service], max_body: int, on_status: Callable[[int], None]
    ) -> None:
        self._app = app
        self._services = {key_of_token(service.tenant.token.encode()): service for service in services}
        self._max_body = max_body
        self._on_status = on_status
        self._too_large = f"The request's body is over this server's limit of {size_text(max_body)}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        max_body = math.inf if scope["path"] == RESUME_PATH else self._max_body
        status = CLIENT_GONE

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SAFE_HEADERS]
                status = int(message["status"])
                self._on_status(status)
            await send(message)

        try:
            app = self._refusal(scope, max_body)
            if app is None and scope["path"] != RESUME_PATH:
                try:
                    receive = _after(await self._read_body(scope, receive), receive)
                except HTTPException as error:
                    app = failure(error.status_code, "InputError", error.detail)
            await (app or self._app)(scope, receive, send_with_headers)
        finally:
            _log_request(scope, status, time.perf_counter() - started)

    async def _read_body(self, scope: Scope, receive: Receive) -> Message:
        """As one message, if it is within the limits. A route would parse it before it could be refused."""
        pieces = []
        size = 0
        message: Message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            pieces.append(message.get("body", b""))
            size += len(pieces[-1])
            if size > (0 if scope["path"] == _OPEN_PATH else self._max_body):
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, self._too_large)
        body = b"".join(pieces)
        is_file = scope["method"] == "PUT" and "/files/" in scope["path"]
        if size > _SMALL_BODY and not is_file and await asyncio.to_thread(structure_cost, body) > _MOST_STRUCTURE_BYTES:
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "Bad request: its JSON holds too many values.")
        return {**message, "body": body}

    def _refusal(self, scope: Scope, max_body: float) -> ASGIApp | None:
        """If there is none, the tenant's service is put in `scope`."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        scope[SERVICE_KEY] = self._services.get(key_of_token(token.strip())) if scheme.lower() == b"bearer" else None
        if not scope[SERVICE_KEY] and scope["path"] != _OPEN_PATH:
            message = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            return failure(HTTPStatus.UNAUTHORIZED, "RemoteError", message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > max_body:
            return failure(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "InputError", self._too_large)
        return None


def _after(first: Message, receive: Receive) -> Receive:
    waiting = [first]

    async def receive_all() -> Message:
        return waiting.pop() if waiting else await receive()

    return receive_all


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    """By its route's pattern, as the path itself may hold a session's id or a file's name."""
    fallback = "/mcp" if scope["path"] == "/mcp" else "(no route)"
    route = getattr(scope.get("route"), "path_format", fallback)
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "(other)"
    secret_id = scope.get("path_params", {}).get("id")
    level = logging.DEBUG if route in (_OPEN_PATH, "/metrics") else logging.INFO  # Monitors ask all day.
    suffix = f" id={id_of_secret(secret_id)}" if secret_id else ""
    service = scope.get(SERVICE_KEY)
    if service and service.tenant.name != OPERATOR:
        suffix += f" tenant={service.tenant.name}"
    _log.log(level, "%s %s: status=%d duration_ms=%.1f%s", method, route, status, seconds * 1000, suffix)
