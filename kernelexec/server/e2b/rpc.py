"""Connect's RPC protocol, with JSON bodies: its errors, and the frames of its streams."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from kernelexec.errors import InputError
from kernelexec.server.bodies import as_json, json_response

STREAM_TYPE = "application/connect+json"
_HEAD = struct.Struct(">BI")  # Flags, and the length.
_PLAIN, _LAST = 0, 2
_CODES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "invalid_argument",
    HTTPStatus.UNAUTHORIZED: "unauthenticated",
    HTTPStatus.FORBIDDEN: "permission_denied",
    HTTPStatus.NOT_FOUND: "not_found",
    HTTPStatus.CONFLICT: "already_exists",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "invalid_argument",
    HTTPStatus.TOO_MANY_REQUESTS: "resource_exhausted",
    HTTPStatus.INSUFFICIENT_STORAGE: "resource_exhausted",
    HTTPStatus.NOT_IMPLEMENTED: "unimplemented",
    HTTPStatus.BAD_GATEWAY: "unavailable",
    HTTPStatus.GATEWAY_TIMEOUT: "deadline_exceeded",
}


def is_rpc(connection: HTTPConnection) -> bool:
    return bool(connection.scope["path"].startswith(("/process.Process/", "/filesystem.Filesystem/")))


def _error(status: int, message: str) -> dict[str, str]:
    return {"code": _CODES.get(status, "internal"), "message": message}


def failure(connection: HTTPConnection, status: int, message: str) -> Response:
    """A stream has no status of its own."""
    if connection.headers.get("content-type", "").startswith(STREAM_TYPE):
        return Response(last_frame(status, message), media_type=STREAM_TYPE)
    return json_response(_error(status, message), status)


def frame(message: Any, flags: int = _PLAIN) -> bytes:
    encoded = as_json(message)
    return _HEAD.pack(flags, len(encoded)) + encoded


def last_frame(status: int = HTTPStatus.OK, message: str = "") -> bytes:
    return frame({} if status == HTTPStatus.OK else {"error": _error(status, message)}, _LAST)


def messages_in(body: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(body):
        start = position + _HEAD.size
        flags, length = _HEAD.unpack_from(body, position) if start <= len(body) else (_PLAIN, 0)
        position = start + length
        if flags != _PLAIN or position > len(body):
            raise InputError("Bad request: a frame is cut short, or compressed. Send plain JSON frames.")
        yield body[start:position]
