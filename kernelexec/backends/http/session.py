"""A session's methods as the server's routes."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, BinaryIO
from urllib.parse import quote

from kernelexec.backends.http.client import Client, cell_fields
from kernelexec.backends.http.files import in_batches, with_files
from kernelexec.backends.protocol import BackendSession, Offer, Uploads
from kernelexec.backends.session_methods import ROUTES
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import ClosedError
from kernelexec.execution.source import Source
from kernelexec.result import Listener, Lost, Result
from kernelexec.snapshots.file import failing_as

_log = logging.getLogger(__name__)


class HttpSession(BackendSession):
    def __init__(
        self, client: Client, opened: Mapping[str, Any], env: Mapping[str, str] | None, offer: Offer | None = None
    ) -> None:
        """`opened` is the server's description. There is an `offer` if another client chose the settings."""
        self.id: str = opened["id"]
        self.uploaded: list[str] = opened["files"]
        self.offer = offer
        self._client = client
        self._path = f"/v1/sessions/{self.id}"
        self._env = env
        self._unsent_notes: list[str] = []
        # Requests on separate connections could overtake each other.
        self._cell_order = asyncio.Lock()
        self._note_order = asyncio.Lock()

    async def _route(self, tail: str) -> str:
        """Return its path, once the server has all that it must have first."""
        if self._env:  # It does not store these, and may have been restarted.
            await self._client.json("PUT", f"{self._path}/env", {"env": self._env})
        if self._unsent_notes:
            await self._send_notes()
        return f"{self._path}/{tail}"

    async def note(self, markdown: str) -> None:
        self._unsent_notes.append(markdown)
        await self._route("notes")

    async def _send_notes(self) -> None:
        async with self._note_order:
            while self._unsent_notes:
                await self._client.json("POST", f"{self._path}/notes", {"markdown": self._unsent_notes[0]})
                del self._unsent_notes[0]

    async def _forward(self, method: str, **arguments: Any) -> Any:
        route = ROUTES[method]
        answer = await self._client.json(route.verb, await self._route(route.path), arguments or None)
        return answer[route.key] if route.key else answer

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        body = cell_fields(source, changes, listener)
        async with self._cell_order:
            return await self._client.run_cell(await self._route("run"), body, listener, self._env)

    async def upload(self, files: Uploads) -> None:
        if not files:
            return
        folder = await self._route("files")
        for batch in await in_thread(in_batches, files):
            is_uploaded = len(batch) > 1 and await self._upload_together(folder, batch)
            if not is_uploaded:
                await self._upload_each(folder, batch)

    async def _upload_together(self, folder: str, files: Uploads) -> bool:
        """False if that is too much for the server, or for a proxy in front of it."""
        too_large = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        body = await in_thread(with_files, {}, files)
        async with self._client.request("POST", folder, body, tolerated=too_large) as response:
            return response.status != too_large

    async def _upload_each(self, folder: str, files: Uploads) -> None:
        for name, upload in files.items():
            query = "?executable=true" if upload.executable else ""
            with upload.open() as content:
                await self._client.json("PUT", f"{folder}/{quote(name)}{query}", content)

    async def download(self, name: str) -> bytes:
        async with self._client.request("GET", await self._route(f"files/{quote(name)}")) as response:
            return await response.read()

    async def history(self) -> Iterator[bytes]:
        """In pieces, each of which is freed once it has been read."""
        async with self._client.request("GET", await self._route("history")) as response:
            pieces = deque([piece async for piece in response.content.iter_any()])
        return (pieces.popleft() for _ in range(len(pieces)))

    async def fetch_lost(self) -> None:
        answer = await self._client.json("GET", await self._route("lost"))
        self.lost = [Lost(**item) for item in answer["lost"]]

    async def download_snapshot(self, file: BinaryIO) -> None:
        async with self._cell_order, self._client.request("GET", await self._route("snapshot")) as response:
            async for data in response.content.iter_chunked(MIB):
                with failing_as("write the snapshot"):
                    await in_thread(file.write, data)

    async def fork(self, count: int) -> Sequence[HttpSession]:
        async with self._cell_order:
            answer = await self._client.json("POST", await self._route("fork"), {"count": count})
        return [HttpSession(self._client, opened, self._env, self.offer) for opened in answer["sessions"]]

    async def close(self, *, is_saved: bool = False) -> None:
        with ignoring(ClosedError, _log, "closing a session that has gone"):
            await self._client.json("DELETE", self._path)
