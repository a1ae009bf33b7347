"""What every request passes first: the token, the limit on its size, and the headers of its answer."""

from __future__ import annotations

import hmac
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..config import size_text

# Whatever a cell wrote, no browser is to run or render it.
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox; default-src 'none'"),
    (b"cache-control", b"no-store"),
]


def failure(status: int, kind: str, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse(
        {"error": {"type": kind, "message": message.encode(errors="replace").decode()}}, status, headers
    )


class Gate:
    def __init__(self, app: ASGIApp, token: str, max_body: int, on_status: Callable[[int], None]) -> None:
        self._app, self._token, self._max_body, self._on_status = app, token.encode(), max_body, on_status
        self._too_large = f"The request's body is over this server's limit of {size_text(max_body)}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send) if scope["type"] == "lifespan" else None
        headers, received = dict(scope["headers"]), 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > self._max_body:
                raise HTTPException(413, self._too_large)
            return message

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
                self._on_status(message["status"])
            await send(message)

        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        app = self._app
        if scope["path"] != "/health" and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)
        ):
            message = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            app = failure(401, "RemoteError", message, {"WWW-Authenticate": "Bearer"})
        elif int(headers.get(b"content-length", 0)) > self._max_body:
            app = failure(413, "InputError", self._too_large)
        await app(scope, counted, labelled)
