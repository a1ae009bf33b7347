"""The routes that save, resume and fork sessions. The server keeps no snapshot for a client: each goes to it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, BinaryIO

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from kernelexec.api.interpreter import resume_open_file
from kernelexec.api.session import use_recorded
from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import InputError
from kernelexec.server import models
from kernelexec.server.bodies import json_response
from kernelexec.server.native import RESUME_PATH
from kernelexec.server.service import Service, TenantService
from kernelexec.server.session_routes import opened
from kernelexec.snapshots.file import check_size, failing_as, pieces_of

router = APIRouter()
_SPOOLING = "keep the snapshot in the server's temporary folder"
_LONGEST_SETTINGS = MIB


@contextlib.asynccontextmanager
async def _spool(service: Service) -> AsyncIterator[BinaryIO]:
    async with service.transfers:
        with failing_as(_SPOOLING), tempfile.TemporaryFile() as file:
            yield file


class _SpooledResponse(StreamingResponse):
    def __init__(self, file: BinaryIO, cleanup: contextlib.AsyncExitStack) -> None:
        size = file.seek(0, os.SEEK_END)
        headers = {"Content-Length": str(size), "Content-Disposition": "attachment; filename=session.snapshot"}
        super().__init__(pieces_of(file, 0, size), headers=headers, media_type="application/octet-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async with self._cleanup:
            await super().__call__(scope, receive, send)


@router.get("/v1/sessions/{id}/snapshot", response_class=Response, responses=models.DOWNLOAD)
async def save(id: str, service: TenantService) -> Response:
    """The session's snapshot, as it is once any running cell has ended."""
    async with contextlib.AsyncExitStack() as cleanup:
        file = await cleanup.enter_async_context(_spool(service))
        await use_recorded(service.session(id), lambda session: session.save(file))
        return _SpooledResponse(file, cleanup.pop_all())


@router.post(RESUME_PATH, status_code=HTTPStatus.CREATED, openapi_extra={"requestBody": {"content": models.BYTES}})
async def resume(request: Request, service: TenantService) -> models.Opened:
    """Open a session from a snapshot. A line of JSON with settings may come before it."""
    stream = request.stream()
    body, start = await _read_settings(stream)
    options = service.settings_for(body) | service.own_options
    limit = options.get("max_snapshot_bytes") or service.operator_settings.max_snapshot_bytes
    check_size(int(request.headers.get("content-length", 0)) - _LONGEST_SETTINGS, limit)
    async with _spool(service) as file:
        file.write(start)
        async for data in stream:
            check_size(file.tell() + len(data), limit)
            await asyncio.to_thread(file.write, data)
        return opened(await resume_open_file(service.box, file, options), service)


async def _read_settings(stream: AsyncIterator[bytes]) -> tuple[models.Sandbox, bytes]:
    """Return them, and what has been read beyond them."""
    start = bytearray()
    async for data in stream:
        start += data
        if start and (not start.startswith(b"{") or b"\n" in data):
            break
        if len(start) > _LONGEST_SETTINGS:
            raise InputError(f"The line of settings is over {size_text(_LONGEST_SETTINGS)}.")
    if not start.startswith(b"{"):
        return models.Sandbox(), bytes(start)
    line, _, rest = bytes(start).partition(b"\n")
    try:
        return models.Sandbox.model_validate_json(line), rest
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None


@router.post("/v1/sessions/{id}/fork", status_code=HTTPStatus.CREATED)
async def fork(id: str, service: TenantService, body: models.Fork | None = None) -> dict[str, list[models.Opened]]:
    """Make new sessions that start as this one is."""
    branches = await service.session(id).fork(body.count if body else 1)
    return {"sessions": [opened(branch, service) for branch in branches]}


@router.get("/v1/sessions/{id}/lost", response_model=dict[str, list[models.Lost]])
async def lost(id: str, service: TenantService) -> Response:
    """What did not come along when the session was resumed, forked or last revived."""
    return json_response({"lost": await use_recorded(service.session(id), lambda session: session.lost())})
