"""What the server needs of each protocol that it speaks. Every request is admitted by exactly one of them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from kernelexec.common.reading import explain
from kernelexec.errors import InputError, KernelExecError
from kernelexec.server.errors import CLIENT_GONE, status_of
from kernelexec.server.service import Service
from kernelexec.server.tenants import key_of_token

_Body = TypeVar("_Body", bound=BaseModel)
_PROBLEMS_SHOWN = 5
ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]
STATE_KEY = "kernelexec.state"  # In a request's scope: what its protocol keeps for the tenant.


class Tokens:
    def __init__(self, services: Sequence[Service]) -> None:
        self.services = services
        self._by_key = {key_of_token(service.tenant.token.encode()): service for service in services}

    def service_for(self, token: str, advice: str) -> Service:
        """`advice` says where this protocol wants the token."""
        service = self._by_key.get(key_of_token(token.strip().encode(errors="replace")))
        if service is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, f"The token is missing or wrong. {advice}")
        return service


def credentials_in(connection: HTTPConnection) -> tuple[str, str]:
    """The scheme of `Authorization` in lower case, and what follows it."""
    scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
    return scheme.lower(), credentials


class WireProtocol:
    paths: ClassVar[re.Pattern[str]]
    app: ASGIApp

    def claims(self, connection: HTTPConnection) -> bool:
        return self.paths.fullmatch(connection.scope["path"]) is not None

    def admit(self, connection: HTTPConnection) -> Service | None:
        """Return the tenant, before any of the body is read. With None, the request may have no body.

        Raises:
            HTTPException: It is refused.
        """
        raise NotImplementedError

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        """In this protocol's own form."""
        raise NotImplementedError

    def carries_file(self, connection: HTTPConnection) -> bool:
        """Its body is not JSON."""
        return False

    def bounds_own_body(self, connection: HTTPConnection) -> bool:
        """Its route reads the body as it comes, against a limit of its own."""
        return False

    async def start(self) -> None: ...

    async def stop(self) -> None:
        """Before the interpreter closes."""

    def _failure_for(self, connection: HTTPConnection, error: KernelExecError) -> Response:
        return self.failure(connection, status_of(error), str(error))

    def _app_of(self, routes: Sequence[BaseRoute]) -> ASGIApp:
        async def refuse(request: Request, error: Any) -> Response:
            if isinstance(error, HTTPException):
                return self.failure(request, error.status_code, error.detail)
            return self._failure_for(request, error)

        async def ignore(_request: Request, _error: Exception) -> Response:
            return Response(status_code=CLIENT_GONE)

        handlers: Mapping[Any, Any] = {HTTPException: refuse, KernelExecError: refuse, ClientDisconnect: ignore}
        app = Starlette(routes=routes, exception_handlers=handlers)
        app.router.redirect_slashes = False
        return app


def unsupported(what: str) -> HTTPException:
    return HTTPException(HTTPStatus.NOT_IMPLEMENTED, f"kernelexec does not support {what}.")


def parsed(model: type[_Body], body: bytes) -> _Body:
    """Whatever its content type, as these protocols' own servers read it. No body is an empty object."""
    try:
        return model.model_validate_json(b"{}" if body.strip() in (b"", b"null") else body)
    except ValidationError as error:
        raise InputError(f"Bad request: {explain(error.errors()[:_PROBLEMS_SHOWN], model.model_fields)}") from None
