"""The routes under /v1."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from ..agents import CodeTool
from ..agents.handles import Handles
from ..agents.providers import Provider
from ..contract import Upload
from ..delivery import OnOutput
from ..errors import InputError
from ..interpreter import AsyncInterpreter
from ..result import Result
from ..tools import Tools
from . import models
from .file_store import FileStore
from .metrics import Metrics
from .policy import tightened
from .responses import cell_response, json_response

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_RESULT: dict[int | str, Any] = {200: {"model": models.Result, "content": {"text/event-stream": {}}}}
_PRIVATE_SETTINGS = {"env", "cache_dir", "conda_mirror", "image"}


class _FileName(PathConvertor):
    regex = r"[\s\S]*"  # Starlette's own stops at a line break, which a cell may put in a name.


register_url_convertor("file", _FileName())


def _files(body: models.WithFiles) -> dict[str, Upload]:
    files = {}
    programs = set(body.executable or ())
    for name, text in (body.files or {}).items():
        try:
            files[name] = Upload(base64.b64decode("".join(text.split()), validate=True), name in programs)
        except ValueError:
            raise InputError(f"The content of the file {name!r} is not base64.") from None
    if not programs <= files.keys():
        raise InputError(f"executable names {min(programs - files.keys())!r}, which is not among the files.")
    return files


def _download(name: str, data: bytes) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}"
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})


def routes(
    box: AsyncInterpreter,
    handles: Handles,
    store: FileStore,
    metrics: Metrics,
    tools: Tools | None,
    extra_packages: Collection[str],
) -> APIRouter:
    router = APIRouter(
        prefix="/v1", responses={"4XX": {"model": models.Failure}, 503: {"model": models.Failure}}
    )
    operator = box.offer_now(tools=tools).settings

    def changes(body: models.Tightening | models.Cell) -> dict[str, Any]:
        return tightened(
            operator,
            body.model_dump(exclude_none=True, exclude={"code", "stream", "files", "executable"}),
            extra_packages,
        )

    @router.post("/run", responses=_RESULT)
    async def run(body: models.Call, request: Request) -> Response:
        """Run a cell in a fresh sandbox."""
        options: dict[str, Any] = changes(body) | {"files": _files(body), "tools": tools}
        return await cell_response(
            request,
            lambda hear: metrics.watch(box.run(body.code, on_output=hear, **options)),
            stream=body.stream,
        )

    @router.post("/offer")
    async def offer(body: models.Tightening) -> Response:
        """The settings, languages, packages and tools that a request with these settings gets."""
        given = await box.offer(tools=tools, **changes(body))
        settings = given.settings.model_dump(exclude=_PRIVATE_SETTINGS) | {
            "mounts": dict.fromkeys(given.settings.mounts, "")
        }
        return json_response(vars(given) | {"settings": settings})

    @router.post("/warm", status_code=204)
    async def warm(body: models.Warming) -> None:
        """Wait until spares for cells like `code` are ready."""
        await box.warm(body.code, **changes(body))

    @router.get("/tool")
    async def tool(provider: Provider = "anthropic", session: bool = False) -> Response:
        """The tool's definition for a model, as it is for calls or for a session."""
        described = CodeTool(box.session(tools=tools)) if session else CodeTool(box, tools=tools)
        return json_response(described.definition(provider))

    @router.post("/sessions", status_code=201)
    async def open_session(body: models.WithFiles | None = None) -> models.Opened:
        body = body or models.WithFiles()
        handle = await handles.add(box.session(files=_files(body), tools=tools, **changes(body)))
        return models.Opened(id=handle, idle_timeout=handles.idle_seconds)

    @router.delete("/sessions/{id}", status_code=204)
    async def close_session(id: str) -> None:
        await handles.close(id)

    @router.post("/sessions/{id}/run", responses=_RESULT)
    async def run_in_session(id: str, body: models.Cell, request: Request) -> Response:
        async def cell(hear: OnOutput | None) -> Result:
            with handles.use(id) as session:
                return await metrics.watch(session.run(body.code, on_output=hear, **changes(body)))

        return await cell_response(request, cell, stream=body.stream)

    @router.post("/sessions/{id}/complete")
    async def complete(id: str, body: models.Completion) -> Response:
        with handles.use(id) as session:
            return json_response(await session.complete(body.code, body.cursor, language=body.language))

    @router.post("/sessions/{id}/interrupt", status_code=204)
    async def interrupt(id: str) -> None:
        with handles.use(id) as session:
            await session.interrupt()

    @router.post("/sessions/{id}/reset", status_code=204)
    async def reset(id: str) -> None:
        with handles.use(id) as session:
            await session.reset()

    @router.get("/sessions/{id}/notebook")
    async def notebook(id: str) -> Response:
        with handles.use(id) as session:
            return json_response(await session.notebook())

    @router.get("/sessions/{id}/files")
    async def list_files(id: str) -> models.Listing:
        with handles.use(id) as session:
            return models.Listing(files=await session.list_files())

    @router.put(
        "/sessions/{id}/files/{name:file}",
        status_code=204,
        openapi_extra={"requestBody": {"content": _BYTES}},
    )
    async def upload(id: str, name: str, request: Request, executable: bool = False) -> None:
        with handles.use(id) as session:
            await session.upload({name: Upload(await request.body(), executable)})

    @router.get(
        "/sessions/{id}/files/{name:file}", response_class=Response, responses={200: {"content": _BYTES}}
    )
    async def download(id: str, name: str) -> Response:
        with handles.use(id) as session:
            return _download(name, await session.download(name))

    @router.get("/files/{id}/{name:file}", response_class=Response, responses={200: {"content": _BYTES}})
    async def result_file(id: str, name: str) -> Response:
        """A file of a result that went out over MCP. With no name, the list of them."""
        file = await asyncio.to_thread(store.get, id, name)
        return _download(name, file.data)

    return router
