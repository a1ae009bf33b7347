"""Which requests are E2B's, who may make them, and the forms of their errors.

A control route takes the tenant's token as its API key. A sandbox's routes take only that sandbox's own tokens.
"""

from __future__ import annotations

import base64
import errno
import hashlib
import hmac
import re
import time
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.server.bodies import json_response
from kernelexec.server.e2b import cell_routes, control_routes, file_routes, process_routes, rpc
from kernelexec.server.e2b.sandbox import SANDBOX_KEY, Sandbox, not_found, sandbox_of
from kernelexec.server.e2b.sandboxes import Sandboxes, sandboxes_of
from kernelexec.server.sandbox_files import FileError
from kernelexec.server.service import Service
from kernelexec.server.wire_protocol import ANY_METHOD, STATE_KEY, Tokens, WireProtocol, unsupported

_CONTROL_PATHS = re.compile(r"(?s)(/v[23])?/(sandboxes|snapshots|templates|volumes|secrets|teams|events)(/.*)?")
_SANDBOX_HOST = re.compile(r"(?P<port>\d+)-(?P<id>[0-9a-f]{48})\.")
_OWN_PORTS = ("49983", "49999")  # Where E2B's daemons listen.
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_IMPLEMENTED)
_FILE_STATUSES = {
    errno.ENOENT: HTTPStatus.NOT_FOUND,
    errno.EEXIST: HTTPStatus.CONFLICT,
    errno.ENOSPC: HTTPStatus.INSUFFICIENT_STORAGE,
    errno.EROFS: HTTPStatus.FORBIDDEN,
    errno.EACCES: HTTPStatus.FORBIDDEN,
    errno.EPERM: HTTPStatus.FORBIDDEN,
}
_UNSUPPORTED = {"Watch": "watching folders", "/Update": "terminals", "templates": "building templates"}


async def _health(request: Request) -> Response:
    await sandboxes_of(request).wake(sandbox_of(request))
    return Response(status_code=HTTPStatus.NO_CONTENT)


async def _anything_else(request: Request) -> Response:
    path = request.scope["path"]
    named = (what for part, what in _UNSUPPORTED.items() if part in path)
    raise unsupported(next(named, f"{request.method} {path!a:.200} of E2B's API"))


def _addressed(connection: HTTPConnection) -> tuple[str, str] | None:
    """The sandbox's id and port."""
    if "e2b-sandbox-id" in connection.headers:
        return connection.headers["e2b-sandbox-id"], connection.headers.get("e2b-sandbox-port", _OWN_PORTS[0])
    host = _SANDBOX_HOST.match(connection.headers.get("host", ""))
    return (host["id"], host["port"]) if host else None


def _is_same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode())


def _is_signed_for(connection: HTTPConnection, sandbox: Sandbox) -> bool:
    query = connection.query_params
    if connection.scope["path"] != "/files" or "signature" not in query:
        return False
    operation = "write" if connection.scope.get("method") == "POST" else "read"
    signed = [query.get("path", ""), operation, query.get("username", ""), sandbox.token("access")]
    expiry = query.get("signature_expiration")
    if expiry is not None:
        if not re.fullmatch(r"[0-9]{1,12}", expiry) or int(expiry) < time.time():
            return False
        signed.append(expiry)
    digest = hashlib.sha256(":".join(signed).encode(errors="replace")).digest()
    return _is_same(query["signature"], f"v1_{base64.b64encode(digest).decode().rstrip('=')}")


def _may_use(connection: HTTPConnection, sandbox: Sandbox) -> bool:
    if _is_same(connection.headers.get("x-access-token"), sandbox.token("access")):
        return True
    if connection.scope["path"].startswith("/contexts"):  # The SDKs send these routes no other token.
        return _is_same(connection.headers.get("e2b-traffic-access-token"), sandbox.token("traffic"))
    return _is_signed_for(connection, sandbox)


class E2bProtocol(WireProtocol):
    paths = re.compile(r"(?s)/(execute|files|contexts(/.*)?|(process\.Process|filesystem\.Filesystem)/.*)")

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._sandboxes = {service: Sandboxes(service) for service in tokens.services}
        self.app = self._route
        self._routes = self._app_of(
            [
                *cell_routes.ROUTES,
                *process_routes.ROUTES,
                *file_routes.ROUTES,
                *control_routes.ROUTES,
                Route("/health", _health),
                Route("/{rest:path}", _anything_else, methods=ANY_METHOD),
            ]
        )

    async def start(self) -> None:
        for sandboxes in self._sandboxes.values():
            await sandboxes.start()

    async def stop(self) -> None:
        for sandboxes in self._sandboxes.values():
            await sandboxes.stop()

    def claims(self, connection: HTTPConnection) -> bool:
        return bool(super().claims(connection) or _is_control(connection) or _addressed(connection))

    def carries_file(self, connection: HTTPConnection) -> bool:
        return bool(connection.scope["path"] == "/files")

    def admit(self, connection: HTTPConnection) -> Service:
        if _is_control(connection):
            service = self._tokens.service_for(connection.headers.get("x-api-key", ""), "Set it as E2B_API_KEY.")
            connection.scope[STATE_KEY] = self._sandboxes[service]
            return service
        sandbox = self._sandbox_for(connection)
        if not _may_use(connection, sandbox):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "The sandbox's access token is missing or wrong.")
        resumes = sandbox.record.resumes_on_use and connection.scope["path"] != "/health"
        if not (sandbox.is_running or resumes):
            raise HTTPException(HTTPStatus.BAD_GATEWAY, not_found(sandbox.record.id))
        connection.scope[STATE_KEY] = self._sandboxes[sandbox.service]
        connection.scope[SANDBOX_KEY] = sandbox
        return sandbox.service

    def _sandbox_for(self, connection: HTTPConnection) -> Sandbox:
        addressed = _addressed(connection)
        if addressed is None:
            return self._signer_of(connection)
        sandbox_id, port = addressed
        if port not in _OWN_PORTS:
            raise unsupported("exposing a sandbox's ports")
        for sandboxes in self._sandboxes.values():
            sandbox = sandboxes.get(sandbox_id)
            if sandbox:
                return sandbox
        raise HTTPException(HTTPStatus.BAD_GATEWAY, not_found(sandbox_id))

    def _signer_of(self, connection: HTTPConnection) -> Sandbox:
        """A signed URL does not name its sandbox."""
        for sandboxes in self._sandboxes.values() if "signature" in connection.query_params else ():
            for sandbox in sandboxes.all():
                if (sandbox.is_running or sandbox.record.resumes_on_use) and _is_signed_for(connection, sandbox):
                    return sandbox
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "It names no sandbox, or its signature is wrong or has expired.")

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        sandbox: Sandbox | None = scope.get(SANDBOX_KEY)
        if sandbox and sandbox.record.resumes_on_use:
            async with sandbox.changing:  # A pause that is under way is let finish.
                if not sandbox.is_running:
                    self._sandboxes[sandbox.service].mark_running(sandbox, sandbox.record.lifetime)
        await self._routes(scope, receive, send)

    def _failure_for(self, connection: HTTPConnection, error: KernelExecError) -> Response:
        if isinstance(error, FileError):
            return self.failure(connection, _FILE_STATUSES.get(error.errno, HTTPStatus.BAD_REQUEST), str(error))
        if isinstance(error, ClosedError):
            status = HTTPStatus.NOT_FOUND if _is_control(connection) else HTTPStatus.BAD_GATEWAY
            return self.failure(connection, status, f"The sandbox was not found. {error}")
        return super()._failure_for(connection, error)

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        status = HTTPStatus.BAD_REQUEST if status == HTTPStatus.UNPROCESSABLE_ENTITY else status
        if rpc.is_rpc(connection):
            return rpc.failure(connection, status, message)
        if connection.scope["path"].startswith(("/execute", "/contexts")):
            # Of a refusal, the JS SDK shows the words only with this status.
            return PlainTextResponse(message, HTTPStatus.NOT_FOUND if status in _REFUSALS else status)
        return json_response({"code": status, "message": message}, status)


def _is_control(connection: HTTPConnection) -> bool:
    return _CONTROL_PATHS.fullmatch(connection.scope["path"]) is not None
