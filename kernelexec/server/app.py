"""The ASGI application."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Collection
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from .. import __version__
from ..agents.handles import IDLE_SECONDS, Handles
from ..agents.mcp import McpTools
from ..config import MIB, Settings, explain
from ..errors import InputError, KernelExecError
from ..interpreter import AsyncInterpreter
from ..tools import Tools
from . import models
from .file_store import FileStore
from .gate import Gate, failure
from .mcp_outlet import ServerOutlet
from .metrics import Metrics
from .responses import error_response
from .routes import routes

MAX_BODY = 256 * MIB


def _invalid(_: Request, error: Any) -> Response:
    problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
    for problem in problems:
        if problem["type"] == "extra_forbidden" and (name := problem["loc"][0]) in (
            *Settings.model_fields,
            "tools",
        ):
            return failure(403, "InputError", f"{name} cannot be set by this request.")
    hint = " Send JSON, with `Content-Type: application/json`." if isinstance(error.body, bytes | str) else ""
    return failure(422, "InputError", f"Bad request: {explain(problems, models.Call.model_fields)}{hint}")


def _refused(request: Request, error: Any) -> Response:
    if error.status_code == 405 and re.match(r"/v1/sessions/[^/]*/files/", request.url.path):
        error.headers = {"Allow": "GET, PUT"}  # Starlette names only the first route of a path.
    return failure(
        error.status_code,
        "InputError" if error.status_code in (400, 413) else "RemoteError",
        error.detail,
        error.headers,
    )


def create_app(
    box: AsyncInterpreter,
    token: str,
    *,
    tools: Tools | None = None,
    extra_packages: Collection[str] = (),
    max_body: int = MAX_BODY,
    idle_timeout: float = IDLE_SECONDS,
) -> ASGIApp:
    """Serve `box`, whose settings are the most that a request can have. It is closed with the application."""
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("The token must be plain ASCII, and not empty.")
    handles = Handles(idle_timeout)
    metrics = Metrics(handles)
    store = FileStore(idle_timeout)
    outlet = ServerOutlet(store, metrics.count_cell)
    resources = {"on_list_resources": outlet.list_resources, "on_read_resource": outlet.read_resource}
    mcp = McpTools(box, handles, outlet, resources, tools=tools)
    transport = StreamableHTTPSessionManager(mcp.server, max_request_body_size=max_body)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with box, transport.run():
            yield

    app = FastAPI(
        title="kernelexec",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_exception_handler(KernelExecError, error_response)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _refused)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    documented = [Depends(HTTPBearer(auto_error=False))]  # The gate does the checking.
    app.include_router(routes(box, handles, store, metrics, tools, extra_packages), dependencies=documented)
    app.router.add_route("/mcp", StreamableHTTPASGIApp(transport), include_in_schema=False)  # type: ignore[arg-type]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get(
        "/metrics",
        response_class=Response,
        dependencies=documented,
        responses={200: {"content": {"text/plain": {}}}, 401: {"model": models.Failure}},
    )
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Gate(app, token, max_body, metrics.count_response)
