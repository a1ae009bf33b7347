"""Where the files and notebooks of the server's MCP clients go: to routes, and to MCP resources."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from kernelexec.api.session import AsyncSession
from kernelexec.common.names import by_importance
from kernelexec.errors import CapacityError, MissingFileError
from kernelexec.result import Result
from kernelexec.server.file_store import FileStore

_ROUTE = "/v1/files/"
_COPIES_IN_JSON = 7  # The file, and its base64 at each step on the way to an answer.
_URLS_SHOWN = 5


def _base_url(context: ServerRequestContext[Any]) -> str:
    return str(context.request.url).partition("?")[0].removesuffix("/mcp") if context.request else ""


class ServerOutlet:
    def __init__(self, store: FileStore, on_result: Callable[[Result], None]) -> None:
        self._store = store
        self._on_result = on_result

    async def hand_over_notebook(self, session_id: str, session: AsyncSession) -> str:
        return (
            f"The notebook is at /v1/sessions/{session_id}/notebook on this server, for as long as the session lasts."
        )

    async def hand_over_files(self, result: Result, context: ServerRequestContext[Any]) -> str | None:
        self._on_result(result)
        if not result.attachments:
            return None
        try:
            result_id = await asyncio.to_thread(self._store.keep, result.attachments)
        except OSError as error:
            return f"[The files could not be kept for the user: {error}]"
        folder = f"{_base_url(context)}{_ROUTE}{result_id}/"
        names = by_importance({attachment.name: len(attachment.data) for attachment in result.attachments})
        lines = [
            f"[For {self._store.seconds:g} seconds, the user can get the files as MCP resources, "
            "or by GET with this server's token:",
            *(folder + quote(name) for name in names[:_URLS_SHOWN]),
        ]
        if len(names) > _URLS_SHOWN:
            lines.append(f"The others are in the same folder, which lists them all: {folder}")
        return "\n".join([*lines, "]"])

    async def list_resources(self, _context: object, _params: object) -> types.ListResourcesResult:
        """None is listed, as only their ids keep one client's files from another."""
        return types.ListResourcesResult(resources=[])

    async def read_resource(
        self, _context: object, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        result_id, _, name = params.uri.partition(_ROUTE)[2].partition("/")
        try:
            file = await asyncio.to_thread(self._store.get, result_id, unquote(name), copies=_COPIES_IN_JSON)
        except MissingFileError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        except CapacityError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        blob = await asyncio.to_thread(base64.b64encode, file.data)
        content = types.BlobResourceContents(uri=params.uri, mime_type=file.mime_type, blob=blob.decode())
        return types.ReadResourceResult(contents=[content])
