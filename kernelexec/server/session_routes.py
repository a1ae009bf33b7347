"""The routes of sessions. Those of the plain methods are made from backends/session_methods.py."""

from __future__ import annotations

import inspect
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import create_model

from kernelexec.api.portal import OnOutput
from kernelexec.backends.session_methods import ROUTES, Route, SessionMethods
from kernelexec.execution.source import keywords_of
from kernelexec.result import Result
from kernelexec.server import models
from kernelexec.server.cells import cell_response, json_response
from kernelexec.server.service import Service


def add_session_routes(router: APIRouter, service: Service) -> None:
    sessions = service.sessions

    @router.post("/v1/sessions", status_code=HTTPStatus.CREATED)
    async def open_session(body: models.SandboxWithFiles | None = None) -> models.Opened:
        options = service.options_for(body or models.SandboxWithFiles())
        session_id = await sessions.add(service.box.session(**options))
        return models.Opened(id=session_id, idle_timeout=sessions.idle_seconds)

    @router.delete("/v1/sessions/{id}", status_code=HTTPStatus.NO_CONTENT)
    async def close_session(id: str) -> None:
        await sessions.close(id)

    @router.post("/v1/sessions/{id}/run", responses=models.RESULT)
    async def run_in_session(id: str, body: models.Cell, request: Request) -> Response:
        async def run_cell(on_output: OnOutput | None) -> Result:
            with sessions.use(id) as session:
                options = service.settings_for(body) | keywords_of(dict(body))
                running = session.run(body.code, on_output=on_output, **options)
                return await service.metrics.watch(running)

        return await cell_response(request, run_cell, stream=body.stream)

    @router.get("/v1/sessions/{id}/notebook")
    async def notebook(id: str) -> Response:
        with sessions.use(id) as session:
            return json_response(await session.notebook())

    for method, route in ROUTES.items():
        _add_method_route(router, service, method, route)


def _add_method_route(router: APIRouter, service: Service, method: str, route: Route) -> None:
    declared = getattr(SessionMethods, method)
    signature = inspect.signature(declared, eval_str=True)
    has_value = signature.return_annotation is not None

    async def answer(session_id: str, arguments: dict[str, Any]) -> Response:
        with service.sessions.use(session_id) as session:
            value = await getattr(session, method)(**arguments)
        if not has_value:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        return json_response({route.key: value} if route.key else value)

    async def without_body(id: str) -> Response:
        return await answer(id, {})

    async def with_body(id: str, body: Any) -> Response:
        service.settings_for(body)  # An argument that is a setting, such as `packages`, needs the operator's leave.
        return await answer(id, dict(body))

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
