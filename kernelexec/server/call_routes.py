"""The routes that need no session."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response

from kernelexec.agents import CodeTool
from kernelexec.agents.providers import Provider
from kernelexec.api.portal import OnOutput
from kernelexec.api.records import known_image_record
from kernelexec.backends.protocol import Offer
from kernelexec.config.settings import SCOPES
from kernelexec.errors import MissingFileError
from kernelexec.execution.source import keywords_of
from kernelexec.result import Result
from kernelexec.server import models
from kernelexec.server.bodies import json_response
from kernelexec.server.cells import cell_response
from kernelexec.server.service import TenantService

_PRIVATE_SETTINGS = {name for name, scope in SCOPES.items() if scope.is_private}


router = APIRouter()


def public_offer(offer: Offer) -> dict[str, Any]:
    """The host's paths are private."""
    settings = offer.settings.model_dump(exclude=_PRIVATE_SETTINGS)
    settings["mounts"] = dict.fromkeys(offer.settings.mounts, "")
    settings["workdir"] = "/work" if offer.settings.workdir else None
    settings["state_dir"] = "(private)" if offer.settings.state_dir else None
    return vars(offer) | {"settings": settings}


@router.post("/v1/run", responses=models.RESULT)
async def run(body: models.Call, request: Request, service: TenantService) -> Response:
    """Run a cell in a fresh sandbox."""
    options = service.options_for(body) | keywords_of(dict(body))

    async def run_cell(on_output: OnOutput | None) -> Result:
        return await service.metrics.watch(service.box.run(body.code, on_output=on_output, **options))

    return await cell_response(request, run_cell, stream=body.stream)


@router.post("/v1/offer")
async def offer(body: models.Sandbox, service: TenantService) -> Response:
    """The settings, languages, packages and tools that a request with these settings gets."""
    return json_response(public_offer(await service.box.offer(**service.own_options, **service.settings_for(body))))


@router.post("/v1/warm", status_code=HTTPStatus.NO_CONTENT)
async def warm(body: models.Warming, service: TenantService) -> None:
    """Wait until spares for cells like `code` are ready."""
    await service.box.warm(body.code, **service.settings_for(body))


@router.get("/v1/images/{image}")
async def image(image: str) -> Response:
    """The spec and lock of the image that a result names."""
    record = known_image_record(image)
    if record is None:
        raise MissingFileError("No cell has run here on an image of that name.")
    return json_response(record)


@router.get("/v1/tool")
async def tool(service: TenantService, provider: Provider = "anthropic", session: bool = False) -> Response:
    """The tool's definition for a model, as it is for calls or for a session."""
    options = service.own_options
    described = CodeTool(service.box.session(**options)) if session else CodeTool(service.box, **options)
    return json_response(described.definition(provider))
