"""The interpreter's interface over HTTP, against `kernelexec serve`. It needs no Linux, and never retries a cell."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

import aiohttp
from pydantic_core import from_json, to_json

from . import errors
from .blocking import Interpreter
from .config import Settings
from .contract import Listener, Offer, Setup, Uploads, relay
from .errors import InputError, KernelExecError, RemoteError
from .interpreter import AsyncInterpreter
from .result import Chunk, Result
from .threads import in_thread


def connect_async(url: str, *, token: str | None = None, **settings: Any) -> AsyncInterpreter:
    """An interpreter on a server. `token` defaults to KERNELEXEC_TOKEN; `settings` may tighten the server's."""
    token = (token or os.environ.get("KERNELEXEC_TOKEN", "")).strip()
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?", url) or url.rstrip(
        "/"
    ).endswith("/v1"):
        raise InputError(
            f"{url!r} is not a URL such as 'http://127.0.0.1:8000', with no user name and no /v1."
        )
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(
            "The server's token is needed, in plain ASCII: pass token=, or set KERNELEXEC_TOKEN."
        )
    given = {name: value for name, value in settings.items() if value is not None}
    return AsyncInterpreter.over(lambda: _Remote(url.rstrip("/"), token, given))


def connect(url: str, *, token: str | None = None, **settings: Any) -> Interpreter:
    """The blocking twin of `connect_async`."""
    return Interpreter.over(connect_async(url, token=token, **settings))


def _error(body: Mapping[str, Any]) -> KernelExecError:
    kind = vars(errors).get(body["error"]["type"])
    known = isinstance(kind, type) and issubclass(kind, KernelExecError)
    return (kind if kind and known else RemoteError)(body["error"]["message"])


class _Remote:
    def __init__(self, url: str, token: str, settings: Mapping[str, Any]) -> None:
        self._url, self._token, self._settings = url, token, settings
        self._client: aiohttp.ClientSession | None = None
        self.sessions: set[_RemoteSession] = set()

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._client = self._client or aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._token}"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            # Shorter than the server's, or a cell could be sent on a connection that it is just closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=15),
        )
        is_json = isinstance(body, Mapping)
        try:
            data = to_json(body) if is_json else body
        except ValueError as error:
            raise InputError(f"Bad setting: {error}") from None
        headers = {"Content-Type": "application/json" if is_json else "application/octet-stream"}
        try:
            async with self._client.request(
                method, self._url + path, data=data, headers=headers, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
                        raise _error(json.loads(await response.read()))
                    raise RemoteError(
                        f"{self._url} answered {response.status} {response.reason}. Is it `kernelexec serve`?"
                    )
                yield response
        except aiohttp.ClientConnectorError as error:
            raise RemoteError(f"Cannot reach {self._url}: {error.os_error}. Nothing ran.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RemoteError(
                f"The connection to {self._url} broke ({error!r}). A cell may have run, and was not sent again."
            ) from None

    async def json(self, method: str, path: str, body: Any = None) -> Any:
        async with self.request(method, path, body) as response:
            return from_json(await response.read() or b"null")

    async def cell(self, path: str, body: dict[str, Any], listener: Listener | None, env: Any) -> Result:
        data = await (self._streamed(path, body, listener) if listener else self.json("POST", path, body))
        result = await in_thread(Result.from_dict, data) if data["attachments"] else Result.from_dict(data)
        result.secrets = data["details"].get("env_shown", {}) | dict(env or {})
        return result

    async def _streamed(self, path: str, body: dict[str, Any], listener: Listener) -> Any:
        async with self.request("POST", path, body | {"stream": True}) as response:
            pending = bytearray()
            async for data in response.content.iter_any():
                start = max(0, len(pending) - 1)
                pending += data
                while (end := pending.find(b"\n\n", start)) >= 0:
                    name, _, payload = pending[:end].partition(b"\ndata: ")
                    del pending[: end + 2]
                    start, event = 0, from_json(payload)
                    if name == b"event: result":
                        return event
                    if name == b"event: error":
                        raise _error(event)
                    await relay([Chunk(**event)], listener)
        raise RemoteError(
            f"{self._url} ended its answer early. The cell may have run, and was not sent again."
        )

    def check(self, setup: Setup) -> None:
        if setup.toolbox:
            raise InputError(
                "tools= cannot be sent to a server. Register them there: kernelexec serve --tool MODULE:FUNCTION"
            )

    def _changes(self, setup: Setup) -> dict[str, Any]:
        self.check(setup)
        return {**self._settings, **setup.changes}

    async def offer(self, setup: Setup) -> Offer:
        data = await self.json("POST", "/v1/offer", self._changes(setup))
        return Offer(
            Settings.model_construct(**data["settings"]),
            *(tuple(data[key]) for key in ("languages", "packages", "tools")),
        )

    async def warm(self, code: str, setup: Setup) -> None:
        await self.json("POST", "/v1/warm", self._changes(setup) | {"code": code})

    async def call(self, code: str, setup: Setup, listener: Listener | None) -> Result:
        body = self._changes(setup) | {"code": code}
        if setup.files:
            body["files"] = await in_thread(
                lambda: {
                    name: base64.b64encode(upload.read()).decode() for name, upload in setup.files.items()
                }
            )
        programs = [name for name, upload in setup.files.items() if upload.executable]
        if programs:
            body["executable"] = programs
        return await self.cell("/v1/run", body, listener, body.get("env"))

    async def open(self, setup: Setup) -> _RemoteSession:
        changes = self._changes(setup)
        session = _RemoteSession(
            self, (await self.json("POST", "/v1/sessions", changes))["id"], changes.get("env")
        )
        try:
            await session.upload(setup.files)
        except BaseException:
            await session.close()
            raise
        return session

    async def close(self) -> None:
        for session in list(self.sessions):
            await session.close()
        if self._client:
            await self._client.close()


class _RemoteSession:
    def __init__(self, remote: _Remote, handle: str, env: Any) -> None:
        self._remote, self._path, self._env = remote, f"/v1/sessions/{handle}", env
        self._order = asyncio.Lock()  # Requests on separate connections could overtake each other.
        remote.sessions.add(self)

    async def run(self, code: str, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        async with self._order:
            return await self._remote.cell(
                f"{self._path}/run", {**changes, "code": code}, listener, self._env
            )

    async def complete(self, code: str, cursor: int, language: str | None) -> dict[str, Any]:
        return dict(
            await self._remote.json(
                "POST", f"{self._path}/complete", {"code": code, "cursor": cursor, "language": language}
            )
        )

    async def upload(self, files: Uploads) -> None:
        for name, upload in files.items():
            query = "?executable=true" if upload.executable else ""
            with upload.open() as content:
                await self._remote.json("PUT", f"{self._path}/files/{quote(name)}{query}", content)

    async def download(self, name: str) -> bytes:
        async with self._remote.request("GET", f"{self._path}/files/{quote(name)}") as response:
            return await response.read()

    async def list_files(self) -> dict[str, int]:
        return dict((await self._remote.json("GET", f"{self._path}/files"))["files"])

    async def interrupt(self) -> None:
        await self._remote.json("POST", f"{self._path}/interrupt")

    async def reset(self) -> None:
        await self._remote.json("POST", f"{self._path}/reset")

    async def close(self) -> None:
        if self in self._remote.sessions:
            self._remote.sessions.discard(self)
            with contextlib.suppress(KernelExecError):  # It has expired, or will.
                await self._remote.json("DELETE", self._path)
