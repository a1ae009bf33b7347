"""Calls and sessions as the server's routes."""

from __future__ import annotations

import asyncio
import base64
import logging
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from kernelexec.backends.http.client import Client
from kernelexec.backends.protocol import BackendSession, Offer, SandboxRequest, Uploads
from kernelexec.backends.session_methods import ROUTES
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import InputError, KernelExecError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result

_log = logging.getLogger(__name__)


def _files_as_json(files: Uploads) -> dict[str, Any]:
    body: dict[str, Any] = {"files": {name: base64.b64encode(file.read()).decode() for name, file in files.items()}}
    programs = [name for name, file in files.items() if file.executable]
    if programs:
        body["executable"] = programs
    return body


class HttpBackend:
    def __init__(self, url: str, token: str, settings: Mapping[str, Any]) -> None:
        self._client = Client(url, token)
        self._settings = settings
        self._sessions: set[HttpSession] = set()

    def check(self, request: SandboxRequest) -> None:
        if request.toolbox:
            raise InputError(
                "tools= cannot be sent to a server. Register them there: kernelexec serve --tool MODULE:FUNCTION"
            )
        if "workdir" in self._settings or "workdir" in request.changes:
            raise InputError(
                "workdir cannot be sent to a server, as only its operator may choose a folder. Use files=."
            )

    def _changes(self, request: SandboxRequest) -> dict[str, Any]:
        self.check(request)
        return {**self._settings, **request.changes}

    async def offer(self, request: SandboxRequest) -> Offer:
        data = await self._client.json("POST", "/v1/offer", self._changes(request))
        settings = Settings.model_construct(**data["settings"])  # Its paths are not this machine's to check.
        return Offer(settings, tuple(data["languages"]), tuple(data["packages"]), tuple(data["tools"]))

    async def warm(self, code: str, request: SandboxRequest) -> None:
        await self._client.json("POST", "/v1/warm", self._changes(request) | {"code": code})

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        body: dict[str, Any] = self._changes(request) | {"code": source.code, **source.invocation}
        if request.files:
            body |= await in_thread(_files_as_json, request.files)
        return await self._client.run_cell("/v1/run", body, listener, body.get("env"))

    async def open(self, request: SandboxRequest) -> HttpSession:
        changes = self._changes(request)
        opened = await self._client.json("POST", "/v1/sessions", changes)
        session = HttpSession(self._client, opened["id"], changes.get("env"), on_close=self._sessions.discard)
        self._sessions.add(session)
        try:
            await session.upload(request.files)
        except BaseException:
            await session.close()
            raise
        return session

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        record: dict[str, Any] = await self._client.json("GET", f"/v1/images/{quote(image_id, safe='')}")
        return record

    async def close(self) -> None:
        for session in list(self._sessions):
            await session.close()
        await self._client.close()


class HttpSession(BackendSession):
    def __init__(
        self, client: Client, session_id: str, env: Mapping[str, str] | None, on_close: Callable[[HttpSession], None]
    ) -> None:
        self._client = client
        self._path = f"/v1/sessions/{session_id}"
        self._env = env
        self._on_close = on_close
        self._is_closed = False
        self._cell_order = asyncio.Lock()  # Requests on separate connections could overtake each other.

    async def _forward(self, method: str, **arguments: Any) -> Any:
        route = ROUTES[method]
        answer = await self._client.json(route.verb, f"{self._path}/{route.path}", arguments or None)
        return answer[route.key] if route.key else answer

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        body = {**changes, "code": source.code, **source.invocation}
        async with self._cell_order:
            return await self._client.run_cell(f"{self._path}/run", body, listener, self._env)

    async def upload(self, files: Uploads) -> None:
        for name, upload in files.items():
            query = "?executable=true" if upload.executable else ""
            with upload.open() as content:
                await self._client.json("PUT", f"{self._path}/files/{quote(name)}{query}", content)

    async def download(self, name: str) -> bytes:
        async with self._client.request("GET", f"{self._path}/files/{quote(name)}") as response:
            return await response.read()

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._on_close(self)
        with ignoring(KernelExecError, _log, "closing a session, which has expired or will"):
            await self._client.json("DELETE", self._path)
