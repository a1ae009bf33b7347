"""Calls, and the ways to a session, as the server's routes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Any, BinaryIO
from urllib.parse import quote

from kernelexec.backends.http.client import Client, cell_fields, encoded
from kernelexec.backends.http.files import with_files
from kernelexec.backends.http.session import HttpSession
from kernelexec.backends.protocol import Offer, SandboxRequest
from kernelexec.common.sizes import MIB
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import InputError, RemoteError, UnknownSessionError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Result


def _offer_from(data: Mapping[str, Any]) -> Offer:
    settings = Settings.model_construct(**data["settings"])  # Its paths are not this machine's to check.
    return Offer(settings, tuple(data["languages"]), tuple(data["packages"]), tuple(data["tools"]))


class HttpBackend:
    def __init__(self, url: str, token: str, settings: Mapping[str, Any]) -> None:
        self._client = Client(url, token)
        self._settings = settings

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
        return _offer_from(await self._client.json("POST", "/v1/offer", self._changes(request)))

    async def warm(self, code: str, request: SandboxRequest) -> None:
        await self._client.json("POST", "/v1/warm", self._changes(request) | {"code": code})

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result:
        fields = cell_fields(source, self._changes(request), listener)
        body = await in_thread(with_files, fields, request.files) if request.files else fields
        return await self._client.run_cell("/v1/run", body, listener, fields.get("env"))

    async def open(self, request: SandboxRequest) -> HttpSession:
        """Without its files, as for `resume`."""
        changes = self._changes(request)
        opened = await self._client.json("POST", "/v1/sessions", changes)
        if "files" not in opened:  # As in the answer of 0.1.0.
            await self._client.json("DELETE", f"/v1/sessions/{opened['id']}")
            raise RemoteError("Cannot use a session: the server's kernelexec is older than this one. Upgrade it.")
        return HttpSession(self._client, opened, changes.get("env"))

    async def resume(self, snapshot: BinaryIO, request: SandboxRequest) -> HttpSession:
        changes = self._changes(request)
        first_line = encoded(changes) + b"\n"

        async def body() -> AsyncIterator[bytes]:
            yield first_line
            snapshot.seek(0)
            piece = await in_thread(snapshot.read, MIB)
            while piece:
                yield piece
                piece = await in_thread(snapshot.read, MIB)

        return HttpSession(self._client, await self._client.json("POST", "/v1/resume", body()), changes.get("env"))

    async def attach(self, session_id: str, request: SandboxRequest) -> HttpSession:
        env = self._changes(request).get("env")
        if not (session_id.isascii() and session_id.isalnum()):  # Such as "..", which would be another route.
            raise UnknownSessionError
        described = await self._client.json("GET", f"/v1/sessions/{session_id}")
        return HttpSession(self._client, described, env, _offer_from(described["offer"]))

    async def sessions(self) -> list[dict[str, Any]]:
        return list((await self._client.json("GET", "/v1/sessions"))["sessions"])

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        record: dict[str, Any] = await self._client.json("GET", f"/v1/images/{quote(image_id, safe='')}")
        return record

    async def trouble(self) -> str | None:
        return None  # That server has its own check.

    async def close(self) -> None:
        await self._client.close()
