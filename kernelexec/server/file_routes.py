"""The routes whose bodies are files."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from kernelexec.backends.protocol import Upload
from kernelexec.common.pieces import Body
from kernelexec.server import models
from kernelexec.server.bodies import SMALL_BODY, body_response
from kernelexec.server.request_memory import RESERVATION_KEY
from kernelexec.server.service import TenantService

_SESSION_FILE = "/v1/sessions/{id}/files/{name:file}"
router = APIRouter()


class _FileName(PathConvertor):
    regex = r"[\s\S]*"  # Starlette's own stops at a line break, which a cell may put in a name.


register_url_convertor("file", _FileName())


def _download(request: Request, name: str, data: bytes) -> Response:
    if len(data) > SMALL_BODY:
        request.scope[RESERVATION_KEY].for_download()
    disposition = f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}"
    return body_response(Body(data), "application/octet-stream", {"Content-Disposition": disposition})


@router.put(_SESSION_FILE, status_code=HTTPStatus.NO_CONTENT, openapi_extra={"requestBody": {"content": models.BYTES}})
async def upload(id: str, name: str, request: Request, service: TenantService, executable: bool = False) -> None:
    session = await service.session(id)
    await session.upload({name: Upload(await request.body(), executable)})


@router.post("/v1/sessions/{id}/files", status_code=HTTPStatus.NO_CONTENT)
async def upload_several(id: str, body: models.Files, service: TenantService) -> None:
    session = await service.session(id)
    await session.upload(body.uploads())


@router.get(_SESSION_FILE, response_class=Response, responses=models.DOWNLOAD)
async def download(id: str, name: str, request: Request, service: TenantService) -> Response:
    return _download(request, name, await service.session(id).download(name))


@router.get("/v1/files/{id}/{name:file}", response_class=Response, responses=models.DOWNLOAD)
async def result_file(id: str, name: str, request: Request, service: TenantService) -> Response:
    """A file of a result that went out over MCP. With no name, the list of them."""
    file = await asyncio.to_thread(service.files.get, id, name)
    return _download(request, name, file.data)
