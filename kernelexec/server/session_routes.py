"""The routes of sessions. Those of the plain methods are made from backends/session_methods.py."""

from __future__ import annotations

import inspect
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import create_model

from kernelexec.api.portal import OnOutput
from kernelexec.api.session import AsyncSession, use_recorded
from kernelexec.backends.session_methods import ROUTES, Route, SessionMethods
from kernelexec.common.json_pieces import json_pieces
from kernelexec.common.text import check_code
from kernelexec.execution.source import keywords_of
from kernelexec.result import Result
from kernelexec.server import models
from kernelexec.server.bodies import as_json, encoding_response, json_response
from kernelexec.server.call_routes import public_offer
from kernelexec.server.cells import cell_response
from kernelexec.server.policy import ForbiddenError
from kernelexec.server.service import Service, TenantService
from kernelexec.snapshots.history import encode as encode_history

router = APIRouter()


def opened(session: AsyncSession, service: Service) -> models.Opened:
    return models.Opened(id=session.id, idle_timeout=service.idle_seconds, files=session.uploaded)


@router.post("/v1/sessions", status_code=HTTPStatus.CREATED)
async def open_session(service: TenantService, body: models.SandboxWithFiles | None = None) -> models.Opened:
    options = service.options_for(body or models.SandboxWithFiles())
    return opened(await service.box.session(**options), service)


@router.get("/v1/sessions", response_model=dict[str, list[models.Listed]])
async def list_sessions(service: TenantService) -> Response:
    """This token's sessions, if the operator lets it list them."""
    if not service.tenant.list_sessions:
        raise ForbiddenError(
            "This token may not list sessions. The operator allows that with --list-sessions, "
            "or with list_sessions = true for a tenant."
        )
    return json_response({"sessions": list(map(vars, await service.box.sessions()))})


@router.get("/v1/sessions/{id}")
async def describe_session(id: str, service: TenantService) -> Response:
    """What opening it gave, and its `offer`. A parked session is not woken."""
    session = await service.session(id)
    return json_response(dict(opened(session, service)) | {"offer": public_offer(await session.offer())})


@router.delete("/v1/sessions/{id}", status_code=HTTPStatus.NO_CONTENT)
async def close_session(id: str, service: TenantService) -> None:
    session = await service.session(id)
    await session.close()


@router.put("/v1/sessions/{id}/env", status_code=HTTPStatus.NO_CONTENT)
async def give_variables(id: str, body: models.Variables, service: TenantService) -> None:
    """The session's `env`, for its next revival. The server forgets it when it stops."""
    await service.session(id, **service.settings_for(body))


@router.post("/v1/sessions/{id}/run", responses=models.RESULT)
async def run_in_session(id: str, body: models.Cell, request: Request, service: TenantService) -> Response:
    async def run_cell(on_output: OnOutput | None) -> Result:
        options = service.settings_for(body) | keywords_of(dict(body))
        return await service.metrics.watch(service.session(id).run(body.code, on_output=on_output, **options))

    return await cell_response(request, run_cell, stream=body.stream)


@router.post("/v1/sessions/{id}/notes", status_code=HTTPStatus.NO_CONTENT)
async def note(id: str, body: models.Note, service: TenantService) -> None:
    """Add a Markdown cell to the notebook."""
    markdown = check_code(body.markdown)
    await use_recorded(service.session(id), lambda session: session.note(markdown))


@router.get("/v1/sessions/{id}/notebook")
async def notebook(id: str, request: Request, service: TenantService) -> Response:
    pieces = json_pieces(await service.session(id).notebook(), as_json)
    return await encoding_response(request, pieces, "application/json")


@router.get("/v1/sessions/{id}/history", include_in_schema=False)
async def history(id: str, request: Request, service: TenantService) -> Response:
    """What the notebook is made from, for kernelexec's own client."""
    entries = await use_recorded(service.session(id), lambda session: session.entries())
    pieces = encode_history(entries, service.operator_settings.env)
    return await encoding_response(request, pieces, "application/jsonl")


def _add_method_route(method: str, route: Route) -> None:
    declared = getattr(SessionMethods, method)
    signature = inspect.signature(declared, eval_str=True)
    has_value = signature.return_annotation is not None

    async def answer(session: AsyncSession, arguments: dict[str, Any]) -> Response:
        value = await getattr(session, method)(**arguments)
        if not has_value:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        return json_response({route.key: value} if route.key else value)

    async def without_body(id: str, service: TenantService) -> Response:
        return await answer(service.session(id), {})

    async def with_body(id: str, body: Any, service: TenantService) -> Response:
        service.settings_for(body)  # An argument that is a setting, such as `packages`, needs the operator's leave.
        return await answer(service.session(id), dict(body))

    fields: dict[str, Any] = {
        name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in signature.parameters.items()
        if name != "self"
    }
    with_body.__annotations__["body"] = create_model(method.title(), __base__=models.RequestBody, **fields)
    value_type = signature.return_annotation
    router.add_api_route(
        f"/v1/sessions/{{id}}/{route.path}",
        with_body if fields else without_body,
        methods=[route.verb],
        name=method,
        description=declared.__doc__.partition("\n")[0],
        status_code=HTTPStatus.OK if has_value else HTTPStatus.NO_CONTENT,
        response_model=dict[str, value_type] if route.key else value_type,  # type: ignore[valid-type]
    )


for _method, _route in ROUTES.items():
    _add_method_route(_method, _route)
