"""kernelexec's own protocol. It takes every request that no other claims."""

from __future__ import annotations

import re
from http import HTTPStatus

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp

from kernelexec.errors import CapacityError
from kernelexec.server.errors import failure, response_for
from kernelexec.server.service import Service
from kernelexec.server.wire_protocol import Tokens, WireProtocol, credentials_in

HEALTH_PATH = "/health"
RESUME_PATH = "/v1/resume"  # Its limit is max_snapshot_bytes, and its body goes to disk.


class NativeProtocol(WireProtocol):
    paths = re.compile(r"(?s).*")

    def __init__(self, tokens: Tokens, app: ASGIApp) -> None:
        self.app = app
        self._tokens = tokens

    def admit(self, connection: HTTPConnection) -> Service | None:
        if connection.scope["path"] == HEALTH_PATH:
            return None
        scheme, token = credentials_in(connection)
        advice = "Send the header `Authorization: Bearer TOKEN`."
        return self._tokens.service_for(token if scheme == "bearer" else "", advice)

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        if status == HTTPStatus.UNAUTHORIZED:
            return failure(status, "RemoteError", message, {"WWW-Authenticate": "Bearer"})
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return response_for(CapacityError(message))
        return failure(status, "InputError", message)

    def carries_file(self, connection: HTTPConnection) -> bool:
        return bool(connection.scope["method"] == "PUT" and "/files/" in connection.scope["path"])

    def bounds_own_body(self, connection: HTTPConnection) -> bool:
        return bool(connection.scope["path"] == RESUME_PATH)
