"""The ASGI application."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Lifespan, Receive, Scope, Send

from kernelexec import __version__
from kernelexec.agents.mcp import McpTools
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.keeping.local import LocalKeeper
from kernelexec.backends.local.backend import LocalBackend
from kernelexec.common.sizes import MIB
from kernelexec.config.settings import IDLE_SECONDS
from kernelexec.errors import InputError
from kernelexec.execution.toolbox import Tools
from kernelexec.server import call_routes, file_routes, models, session_routes, snapshot_routes
from kernelexec.server.e2b.protocol import E2bProtocol
from kernelexec.server.errors import add_error_handlers
from kernelexec.server.fusion.grader import Grader
from kernelexec.server.fusion.protocol import FusionProtocol
from kernelexec.server.jupyter.protocol import JupyterProtocol
from kernelexec.server.mcp_outlet import ServerOutlet
from kernelexec.server.metrics import Metrics
from kernelexec.server.middleware import OPERATOR, RequestGuard
from kernelexec.server.native import NativeProtocol
from kernelexec.server.policy import ForbiddenError
from kernelexec.server.request_memory import ParkOne
from kernelexec.server.service import SERVICE_KEY, Service, TenantService
from kernelexec.server.tenants import Tenant, check_distinct, checked_token
from kernelexec.server.wire_protocol import Tokens, WireProtocol

MAX_BODY = 256 * MIB


class Application(RequestGuard):
    """With what its fronts need."""

    services: Sequence[Service]
    graders: Mapping[Service, Grader]
    metrics: Metrics


def new_fastapi(lifespan: Lifespan[FastAPI] | None = None) -> FastAPI:
    app = FastAPI(
        title="kernelexec",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # FastAPI's own spans and records would hold each path, with its session's id and file's name.
        telemetry={"tracing": False, "logs": False},
    )
    add_error_handlers(app)
    return app


def create_app(
    box: AsyncInterpreter,
    token: str | None = None,
    *,
    tenants: Sequence[Tenant] = (),
    tools: Tools | None = None,
    extra_packages: Collection[str] = (),
    max_body: int = MAX_BODY,
    idle_timeout: float | None = None,
    list_sessions: bool = False,
) -> Application:
    """Return the application that `kernelexec serve` runs, for any ASGI server.

    Args:
        box: Its settings are the most that a request can have. It is closed with the application.
        token: What every request but `/health` must send: as `Authorization: Bearer TOKEN`, or as its protocol has it.
        tenants: Further tokens, each with its own sessions and quotas. With these, `token` may be left out.
        tools: Functions of this process that cells may call.
        extra_packages: What a request may install, beside the interpreter's own `allow_packages`.
        max_body: The largest request, in bytes.
        idle_timeout: In place of the interpreter's. If neither is set, it is 1,800 seconds.
        list_sessions: Whether `token` may list its sessions.

    Raises:
        InputError: A token is empty or not plain ASCII, or two tenants have the same name or token.
    """
    settings = box.offer_now().settings
    state_dirs = _state_dirs(box, settings.state_dir, tenants)
    if token is not None or not tenants:
        operator = Tenant(
            name=OPERATOR, token=checked_token(token or ""), list_sessions=list_sessions, read_metrics=True
        )
        tenants = [operator, *tenants]
    check_distinct(tenants)
    if len(tenants) > 1:  # Or one tenant, with sessions that cannot be parked, could keep the others out.
        share = {"max_sessions": max(1, settings.max_sessions // len(tenants))}
        tenants = [tenant.model_copy(update=share) if tenant.max_sessions is None else tenant for tenant in tenants]
    metrics = Metrics()
    idle_seconds = idle_timeout or settings.idle_timeout or IDLE_SECONDS
    shared: dict[str, Any] = {"tools": tools, "extra_packages": extra_packages, "idle_seconds": idle_seconds}
    services = [Service(box, tenant, metrics, state_dir=state_dirs[tenant.name], **shared) for tenant in tenants]
    mcp_transports = {service: _mcp_transport(service, max_body) for service in services}
    tokens = Tokens(services)
    graders = {service: Grader(service) for service in services}
    # A server that only passes its requests on to another cannot reach into the sandboxes.
    others: list[WireProtocol] = []
    if isinstance(box.keeper, LocalKeeper):
        others = [E2bProtocol(tokens), FusionProtocol(tokens, graders), JupyterProtocol(tokens)]

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with box, contextlib.AsyncExitStack() as running:
            for transport in mcp_transports.values():
                await running.enter_async_context(transport.run())
            for protocol in others:
                await protocol.start()
                running.push_async_callback(protocol.stop)
            yield

    app = new_fastapi(lifespan)
    # The dependency only puts the token in the schema. RequestGuard does the checking.
    app.include_router(_routes(), dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.router.add_route("/mcp", _McpOfTenant(mcp_transports), include_in_schema=False)  # type: ignore[arg-type]

    @app.get("/health", response_model=dict[str, str], responses={503: {"model": dict[str, str]}})
    async def health() -> Response:
        trouble = await box.portal.call(box.keeper.backend.trouble())
        if trouble:
            return JSONResponse({"status": "unavailable", "reason": trouble}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "ok"})

    application = Application([*others, NativeProtocol(tokens, app)], max_body, metrics.count_response, _parker_of(box))
    application.services, application.graders, application.metrics = services, graders, metrics
    return application


def _parker_of(box: AsyncInterpreter) -> ParkOne | None:
    """Only sessions on this machine take its memory."""
    backend = box.keeper.backend
    if isinstance(backend, LocalBackend):
        return lambda: box.portal.call(backend.park_for_memory())
    return None


def _state_dirs(box: AsyncInterpreter, state_dir: Path | None, tenants: Sequence[Tenant]) -> dict[str, Path | None]:
    """By the tenant's name."""
    if tenants and not isinstance(box.keeper, LocalKeeper):
        raise InputError("Tenants need an interpreter on this machine or on Ray, and not on another server.")
    folders = {OPERATOR: state_dir}
    for tenant in tenants:
        if tenant.name in folders:
            raise InputError(f"The name {tenant.name} is taken. Give the tenant another.")
        folders[tenant.name] = state_dir and state_dir / "tenants" / tenant.name
    return folders


class _McpOfTenant:
    def __init__(self, transports: Mapping[Service, StreamableHTTPSessionManager]) -> None:
        self._transports = transports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._transports[scope[SERVICE_KEY]].handle_request(scope, receive, send)


def _mcp_transport(service: Service, max_body: int) -> StreamableHTTPSessionManager:
    outlet = ServerOutlet(service.files, service.metrics.count_cell)
    handlers = {"on_list_resources": outlet.list_resources, "on_read_resource": outlet.read_resource}
    mcp = McpTools(service.box, outlet, handlers, has_sessions=True, **service.own_options)
    return StreamableHTTPSessionManager(mcp.server, max_request_body_size=max_body)


def _routes() -> APIRouter:
    router = APIRouter(responses=models.FAILURES)
    for routes in (call_routes, session_routes, snapshot_routes, file_routes):
        router.include_router(routes.router)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics(service: TenantService) -> Response:
        if not service.tenant.read_metrics:
            raise ForbiddenError("This token may not read the metrics. The operator allows that with read_metrics.")
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
