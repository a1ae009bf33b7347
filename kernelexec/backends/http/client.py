"""Requests to the server, with its errors turned back into exceptions."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from kernelexec import errors
from kernelexec.backends.output_queue import relay
from kernelexec.common.pieces import Body
from kernelexec.common.threads import in_thread
from kernelexec.errors import InputError, KernelExecError, RemoteError
from kernelexec.execution.source import Source
from kernelexec.result import Chunk, Listener, Result

_CONNECT_SECONDS = 30
# Shorter than the server's, or a cell could be sent on a connection that it is just closing.
_KEEP_ALIVE_SECONDS = 15
_FIRST_FAILING_STATUS = 300
_READ_BYTES = 2**20
_JSON = {"Content-Type": "application/json"}


def _error_from(body: Mapping[str, Any]) -> KernelExecError:
    kind = vars(errors).get(body["error"]["type"])
    if not (isinstance(kind, type) and issubclass(kind, KernelExecError)):
        kind = RemoteError
    return kind(body["error"]["message"])


def encoded(body: Mapping[str, Any]) -> bytes:
    try:
        return to_json(body)
    except ValueError as error:
        raise InputError(f"Bad setting: {error}") from None


def cell_fields(source: Source, changes: Mapping[str, Any], listener: Listener | None) -> dict[str, Any]:
    fields = {**changes, "code": source.code, **source.invocation}
    return fields | {"stream": True} if listener else fields


def _data_and_headers(body: Any) -> tuple[Any, dict[str, str]]:
    if isinstance(body, Mapping):
        return encoded(body), _JSON
    if isinstance(body, Body):
        return body.whole() if body.is_small else body.pieces(), _JSON | {"Content-Length": str(body.size)}
    return body, {"Content-Type": "application/octet-stream"}


class Client:
    def __init__(self, url: str, token: str) -> None:
        self._url = url
        self._token = token
        self._http: aiohttp.ClientSession | None = None

    def _connections(self) -> aiohttp.ClientSession:
        if self._http is None:  # It has to be made on the loop that uses it.
            self._http = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {self._token}"},
                read_bufsize=_READ_BYTES,
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            )
        return self._http

    @contextlib.asynccontextmanager
    async def request(
        self, verb: str, path: str, body: Any = None, *, tolerated: HTTPStatus | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A mapping or a `Body` is sent as JSON, and any other body as it is."""
        data, headers = _data_and_headers(body)
        sending = self._connections().request(verb, self._url + path, data=data, headers=headers, allow_redirects=False)
        try:
            async with sending as response:
                if response.status >= _FIRST_FAILING_STATUS and response.status != tolerated:
                    raise await self._failure(response)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise RemoteError(f"Cannot reach {self._url}: {error.os_error}. Nothing ran.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RemoteError(
                f"The connection to {self._url} broke ({error!r}). A cell may have run, and was not sent again."
            ) from None

    async def _failure(self, response: aiohttp.ClientResponse) -> KernelExecError:
        try:
            return _error_from(from_json(await response.read()))
        except (ValueError, KeyError, TypeError):
            return RemoteError(f"{self._url} answered {response.status} {response.reason}. Is it `kernelexec serve`?")

    async def json(self, verb: str, path: str, body: Any = None) -> Any:
        async with self.request(verb, path, body) as response:
            return from_json(await response.read() or b"null")

    async def run_cell(
        self, path: str, body: dict[str, Any] | Body, listener: Listener | None, env: Mapping[str, str] | None
    ) -> Result:
        data = await (self._streamed(path, body, listener) if listener else self.json("POST", path, body))
        result = await in_thread(Result.from_dict, data) if data["attachments"] else Result.from_dict(data)
        result.secrets = data["details"].get("env_shown", {}) | dict(env or {})
        return result

    async def _streamed(self, path: str, body: dict[str, Any] | Body, listener: Listener) -> Any:
        async with self.request("POST", path, body) as response:
            async for name, event in _events(response.content):
                if name == b"result":
                    return event
                if name == b"error":
                    raise _error_from(event)
                await relay([Chunk(**event)], listener)
        raise RemoteError(f"{self._url} ended its answer early. The cell may have run, and was not sent again.")

    async def close(self) -> None:
        if self._http:
            await self._http.close()


async def _events(stream: aiohttp.StreamReader) -> AsyncIterator[tuple[bytes, Any]]:
    """The name and JSON of each of the server's events. aiohttp's own reader of lines refuses long ones."""
    pending = bytearray()
    async for data in stream.iter_any():
        searched = max(0, len(pending) - 1)
        pending += data
        end = pending.find(b"\n\n", searched)
        while end >= 0:
            head, _, payload = pending[:end].partition(b"\ndata: ")
            del pending[: end + 2]
            yield bytes(head.removeprefix(b"event: ")), from_json(payload)
            end = pending.find(b"\n\n")
