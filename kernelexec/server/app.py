"""The ASGI application."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Collection

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.security import HTTPBearer
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from kernelexec import __version__
from kernelexec.agents.mcp import McpTools
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.registry import IDLE_SECONDS
from kernelexec.common.sizes import MIB
from kernelexec.errors import InputError
from kernelexec.execution.toolbox import Tools
from kernelexec.server import models
from kernelexec.server.call_routes import add_call_routes
from kernelexec.server.errors import add_error_handlers
from kernelexec.server.file_routes import add_file_routes
from kernelexec.server.mcp_outlet import ServerOutlet
from kernelexec.server.middleware import RequestGuard
from kernelexec.server.service import Service
from kernelexec.server.session_routes import add_session_routes

MAX_BODY = 256 * MIB


def create_app(
    box: AsyncInterpreter,
    token: str,
    *,
    tools: Tools | None = None,
    extra_packages: Collection[str] = (),
    max_body: int = MAX_BODY,
    idle_timeout: float = IDLE_SECONDS,
) -> ASGIApp:
    """Return the application that `kernelexec serve` runs, for any ASGI server.

    Args:
        box: Its settings are the most that a request can have. It is closed with the application.
        token: What every request but `/health` must send as `Authorization: Bearer TOKEN`.
        tools: Functions of this process that cells may call.
        extra_packages: What a request may install, beside the interpreter's own `allow_packages`.
        max_body: The largest request, in bytes.
        idle_timeout: The seconds after which an unused session expires.

    Raises:
        InputError: The token is empty, or is not plain ASCII.
    """
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("The token must be plain ASCII, and not empty.")
    service = Service(box, tools, extra_packages, idle_timeout)
    mcp_transport = _mcp_transport(service, max_body)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with box, mcp_transport.run():
            yield

    app = FastAPI(
        title="kernelexec",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    add_error_handlers(app)
    # The dependency only puts the token in the schema. RequestGuard does the checking.
    app.include_router(_routes(service), dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.router.add_route("/mcp", StreamableHTTPASGIApp(mcp_transport), include_in_schema=False)  # type: ignore[arg-type]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return RequestGuard(app, token, max_body, service.metrics.count_response)


def _mcp_transport(service: Service, max_body: int) -> StreamableHTTPSessionManager:
    outlet = ServerOutlet(service.files, service.metrics.count_cell)
    handlers = {"on_list_resources": outlet.list_resources, "on_read_resource": outlet.read_resource}
    mcp = McpTools(service.box, service.sessions, outlet, handlers, **service.own_options)
    return StreamableHTTPSessionManager(mcp.server, max_request_body_size=max_body)


def _routes(service: Service) -> APIRouter:
    router = APIRouter(responses=models.FAILURES)
    add_call_routes(router, service)
    add_session_routes(router, service)
    add_file_routes(router, service)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
