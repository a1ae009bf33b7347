"""The routes, and how a client of SandboxFusion gives its token."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Awaitable, Mapping
from http import HTTPStatus

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.common.reading import from_base64
from kernelexec.errors import CapacityError, InputError, KernelExecError
from kernelexec.server.bodies import json_response
from kernelexec.server.errors import CLIENT_GONE
from kernelexec.server.fusion import running
from kernelexec.server.fusion.grader import Grader
from kernelexec.server.fusion.models import RunCode, RunJupyter
from kernelexec.server.fusion.running import Reply
from kernelexec.server.fusion.waiting_line import Ticket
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


async def _answer(request: Request, work: Awaitable[Reply]) -> Response:
    try:
        answer = await unless_client_goes(request.receive, work)
    except CapacityError:
        raise
    except KernelExecError as error:
        answer = running.reply("SandboxError", str(error))
    return json_response(answer) if answer else Response(status_code=CLIENT_GONE)


async def _run_code(request: Request) -> Response:
    grader: Grader = request.scope[STATE_KEY]
    sent = await request.body()
    body = parsed(RunCode, sent)
    return await _answer(request, grader.run_code(Ticket.of(sent, body.slack, body.longest_answer), body))


async def _run_jupyter(request: Request) -> Response:
    grader: Grader = request.scope[STATE_KEY]
    sent = await request.body()
    body = parsed(RunJupyter, sent)
    return await _answer(request, grader.run_jupyter(Ticket.of(sent, body.slack), body))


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

    def __init__(self, tokens: Tokens, graders: Mapping[Service, Grader]) -> None:
        self.app = self._app_of(_ROUTES)
        self._tokens = tokens
        self._graders = graders

    def admit(self, connection: HTTPConnection) -> Service:
        service = self._tokens.service_for(_token_in(connection), "Put it in the URL, as in http://x:TOKEN@host.")
        connection.scope[STATE_KEY] = self._graders[service]
        return service

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        if status == HTTPStatus.TOO_MANY_REQUESTS:  # verl would not try again after that one.
            return json_response({"detail": f"{message} Send the request again."}, HTTPStatus.GATEWAY_TIMEOUT)
        return json_response({"detail": message}, status)


def _token_in(connection: HTTPConnection) -> str:
    """The clients have no setting for one, but send a URL's password as Basic authentication."""
    scheme, credentials = credentials_in(connection)
    if scheme == "basic":
        with contextlib.suppress(InputError):
            user, _, password = from_base64(credentials, "It").decode(errors="replace").partition(":")
            return password or user
    return credentials if scheme == "bearer" else ""
