"""The routes, and how a client of SandboxFusion gives its token."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.api.read_ahead import cells_at_once
from kernelexec.common.reading import from_base64
from kernelexec.errors import CapacityError, InputError, KernelExecError
from kernelexec.server.bodies import json_response
from kernelexec.server.errors import CLIENT_GONE
from kernelexec.server.fusion import running
from kernelexec.server.fusion.models import RunCode, RunJupyter
from kernelexec.server.fusion.running import Reply
from kernelexec.server.fusion.waiting_line import WaitingLine
from kernelexec.server.service import Service
from kernelexec.server.streaming import unless_client_goes
from kernelexec.server.wire_protocol import (
    ANY_METHOD,
    STATE_KEY,
    Tokens,
    WireProtocol,
    credentials_in,
    parsed,
    unsupported,
)

_RETRY_SECONDS = 0.1
_WIDTH_SECONDS = 10  # A cluster's pool grows and shrinks.


class _Grader:
    """One tenant's."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._line = WaitingLine()
        self._width_is_due_at = 0.0

    async def answer(
        self, request: Request, body: RunCode | RunJupyter, run: Callable[[], Awaitable[Reply]]
    ) -> Response:
        try:
            answer = await unless_client_goes(request.receive, self._in_turn(await request.body(), body, run))
        except CapacityError as error:
            raise HTTPException(HTTPStatus.GATEWAY_TIMEOUT, f"{error} Send the request again.") from None
        except KernelExecError as error:
            answer = running.reply("SandboxError", str(error))
        return json_response(answer) if answer else Response(status_code=CLIENT_GONE)

    async def _in_turn(self, sent: bytes, body: RunCode | RunJupyter, run: Callable[[], Awaitable[Reply]]) -> Reply:
        arrived = asyncio.get_running_loop().time()
        if arrived > self._width_is_due_at:
            self._width_is_due_at = arrived + _WIDTH_SECONDS
            self._line.width = cells_at_once((await self.service.box.offer()).settings.concurrency or 1)
        async with self._line.turn(sent, body.slack):
            try:
                async with asyncio.timeout_at(body.longest_answer and arrived + body.longest_answer):
                    return await _once_there_is_room(run, arrived + body.slack)
            except TimeoutError:
                raise CapacityError("The server was too busy to finish the program in time.") from None


async def _once_there_is_room(run: Callable[[], Awaitable[Reply]], latest_start: float) -> Reply:
    while True:
        try:
            return await run()
        except CapacityError as error:  # Other clients have filled the pool, or the memory.
            if isinstance(error, running.StoppedError) or asyncio.get_running_loop().time() > latest_start:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


async def _run_code(request: Request) -> Response:
    grader: _Grader = request.scope[STATE_KEY]
    body = parsed(RunCode, await request.body())
    return await grader.answer(request, body, lambda: running.run_code(grader.service, body))


async def _run_jupyter(request: Request) -> Response:
    grader: _Grader = request.scope[STATE_KEY]
    body = parsed(RunJupyter, await request.body())
    return await grader.answer(request, body, lambda: running.run_jupyter(grader.service, body))


async def _ping(_: Request) -> Response:
    return json_response("pong")


async def _anything_else(_: Request) -> Response:
    raise unsupported("this part of SandboxFusion's API: only POST /run_code and POST /run_jupyter")


_ROUTES = [
    Route("/run_code", _run_code, methods=["POST"]),
    Route("/run_jupyter", _run_jupyter, methods=["POST"]),
    Route("/v1/ping", _ping),
    Route("/{rest}", _anything_else, methods=ANY_METHOD),
]


class FusionProtocol(WireProtocol):
    paths = re.compile(r"/(run_code|run_jupyter|v1/ping|list_datasets|list_ids|get_prompts|get_prompt_by_id|submit)")

    def __init__(self, tokens: Tokens) -> None:
        self.app = self._app_of(_ROUTES)
        self._tokens = tokens
        self._graders = {service: _Grader(service) for service in tokens.services}

    def admit(self, connection: HTTPConnection) -> Service:
        service = self._tokens.service_for(_token_in(connection), "Put it in the URL, as in http://x:TOKEN@host.")
        connection.scope[STATE_KEY] = self._graders[service]
        return service

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        return json_response({"detail": message}, status)


def _token_in(connection: HTTPConnection) -> str:
    """The clients have no setting for one, but send a URL's password as Basic authentication."""
    scheme, credentials = credentials_in(connection)
    if scheme == "basic":
        with contextlib.suppress(InputError):
            user, _, password = from_base64(credentials, "It").decode(errors="replace").partition(":")
            return password or user
    return credentials if scheme == "bearer" else ""
