"""The routes, and how a client of Jupyter gives its token."""

from __future__ import annotations

import re
import secrets
from http import HTTPStatus

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.status import WS_1007_INVALID_FRAME_PAYLOAD_DATA
from starlette.websockets import WebSocket

from kernelexec import __version__
from kernelexec.server.bodies import holds_too_many_values, json_response
from kernelexec.server.jupyter import frames
from kernelexec.server.jupyter.clients import Client
from kernelexec.server.jupyter.kernel import Kernel
from kernelexec.server.jupyter.kernels import Kernels
from kernelexec.server.service import Service
from kernelexec.server.wire_protocol import (
    ANY_METHOD,
    STATE_KEY,
    Tokens,
    WireProtocol,
    credentials_in,
    parsed,
    unsupported,
)


class _NewKernel(BaseModel):
    name: str | None = None
    env: dict[str, str] | None = None


def _kernels(connection: HTTPConnection) -> Kernels:
    kernels: Kernels = connection.scope[STATE_KEY]
    return kernels


async def _version(_: Request) -> Response:
    return json_response({"version": __version__})


async def _specs(request: Request) -> Response:
    return json_response({"default": _kernels(request).default_name, "kernelspecs": _kernels(request).specs()})


async def _spec(request: Request) -> Response:
    name = request.path_params["name"]
    spec = _kernels(request).specs().get(name)
    if spec is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"Kernel spec {name:.100} not found")
    return json_response(spec)


async def _list(request: Request) -> Response:
    return json_response([kernel.describe() for kernel in await _kernels(request).all()])


async def _start(request: Request) -> Response:
    body = parsed(_NewKernel, await request.body())
    kernel = await _kernels(request).start(body.name, body.env or {})
    return json_response(kernel.describe(), HTTPStatus.CREATED, {"Location": f"/api/kernels/{kernel.record.id}"})


async def _describe(request: Request) -> Response:
    kernel = await _kernels(request).find_alive(request.path_params["id"])
    return json_response(kernel.describe())


async def _end(request: Request) -> Response:
    await _kernels(request).end(_kernels(request).find(request.path_params["id"]))
    return Response(status_code=HTTPStatus.NO_CONTENT)


async def _interrupt(request: Request) -> Response:
    await _kernels(request).interrupt(await _kernels(request).find_alive(request.path_params["id"]))
    return Response(status_code=HTTPStatus.NO_CONTENT)


async def _restart(request: Request) -> Response:
    kernel = _kernels(request).find(request.path_params["id"])
    await _kernels(request).restart(kernel)
    return json_response(kernel.describe())


async def _anything_else(_: Request) -> Response:
    raise unsupported("this part of Jupyter's API: only /api/kernelspecs and /api/kernels")


async def _channels(socket: WebSocket) -> None:
    try:
        kernel = await _kernels(socket).find_alive(socket.path_params["id"])
    except HTTPException:
        await socket.close()
        return
    is_v1 = frames.V1_SUBPROTOCOL in socket.scope.get("subprotocols", ())
    await socket.accept(frames.V1_SUBPROTOCOL if is_v1 else None)
    client = Client(socket, socket.query_params.get("session_id") or secrets.token_hex(8), is_v1)
    try:
        await kernel.clients.add(client)
        await _read_messages(client, kernel)
    finally:
        kernel.clients.remove(client)


async def _read_messages(client: Client, kernel: Kernel) -> None:
    while True:
        received = await client.socket.receive()
        if received["type"] == "websocket.disconnect":
            return
        frame = received["bytes"] if received.get("text") is None else received["text"]
        try:
            if await holds_too_many_values(frame.encode() if isinstance(frame, str) else frame):
                raise ValueError("it holds too many values")
            message = frames.decode(frame, is_v1=client.is_v1)
        except ValueError as error:
            await client.socket.close(WS_1007_INVALID_FRAME_PAYLOAD_DATA, f"Not a Jupyter message: {error!a:.80}")
            return
        await kernel.take(message, client.session_id)


_ROUTES = [
    Route("/api", _version),
    Route("/api/kernelspecs", _specs),
    Route("/api/kernelspecs/{name}", _spec),
    Route("/api/kernels", _list),
    Route("/api/kernels", _start, methods=["POST"]),
    Route("/api/kernels/{id}", _describe),
    Route("/api/kernels/{id}", _end, methods=["DELETE"]),
    Route("/api/kernels/{id}/interrupt", _interrupt, methods=["POST"]),
    Route("/api/kernels/{id}/restart", _restart, methods=["POST"]),
    WebSocketRoute("/api/kernels/{id}/channels", _channels),
    Route("/api{rest:path}", _anything_else, methods=ANY_METHOD),
]


class JupyterProtocol(WireProtocol):
    paths = re.compile(r"/api(/.*)?")

    def __init__(self, tokens: Tokens) -> None:
        self.app = self._app_of(_ROUTES)
        self._tokens = tokens
        self._kernels = {service: Kernels(service) for service in tokens.services}

    def admit(self, connection: HTTPConnection) -> Service:
        scheme, in_header = credentials_in(connection)
        token = in_header if scheme in ("token", "bearer") else connection.query_params.get("token", "")
        service = self._tokens.service_for(token, "Send `Authorization: token TOKEN`, or `?token=TOKEN`.")
        connection.scope[STATE_KEY] = self._kernels[service]
        connection.scope["path"] = connection.scope["path"].removesuffix("/")
        return service

    def failure(self, connection: HTTPConnection, status: int, message: str) -> Response:
        as_in_jupyter: dict[int, int] = {
            HTTPStatus.UNAUTHORIZED: HTTPStatus.FORBIDDEN,
            HTTPStatus.GONE: HTTPStatus.NOT_FOUND,
            HTTPStatus.UNPROCESSABLE_ENTITY: HTTPStatus.BAD_REQUEST,
        }
        return json_response({"message": message, "reason": None}, as_in_jupyter.get(status, status))

    async def stop(self) -> None:
        for kernels in self._kernels.values():
            kernels.stop()
