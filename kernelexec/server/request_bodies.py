"""Reads a request's body whole, unless it is past a limit or the server has no memory for it."""

from __future__ import annotations

import asyncio
import io
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from kernelexec.common.json_cost import parsed_cost
from kernelexec.common.sizes import MIB, size_text
from kernelexec.server.bodies import SMALL_BODY, holds_too_many_values
from kernelexec.server.request_memory import Reservation

_BYTES_BETWEEN_LOOKS = MIB


@dataclass(frozen=True)
class Expected:
    """What is known of a body from its request's head."""

    size: int  # 0 if it is not given.
    most_bytes: int
    is_json: bool


def _cost_of_use(size: int, parsed_size: int) -> int:
    """Beside the body itself: its text, the values that are parsed from that, and the files among those."""
    return 2 * parsed_size + size


async def read_body(receive: Receive, expected: Expected, reservation: Reservation) -> Message:
    """As one message. A route would parse it before it could be refused."""
    _check_size(expected.size, expected)
    body = io.BytesIO()
    next_look = SMALL_BODY
    message: Message = {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body.write(message.get("body", b""))
        size = body.tell()
        _check_size(size, expected)
        if size > next_look:
            next_look = size + _BYTES_BETWEEN_LOOKS
            whole_size = max(size, expected.size)
            parsed_size = whole_size if expected.is_json else 0
            await reservation.change_to(whole_size - size + _cost_of_use(whole_size, parsed_size))
    content = body.getvalue()
    if expected.is_json:
        await _check_json(content, reservation)
    reservation.release()  # The route parses it in this turn of the loop, before another request can look.
    return {**message, "body": content}


def _check_size(size: int, expected: Expected) -> None:
    if size > expected.most_bytes:
        message = f"The request's body is over this server's limit of {size_text(expected.most_bytes)}."
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


async def _check_json(content: bytes, reservation: Reservation) -> None:
    if await holds_too_many_values(content):
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "Bad request: its JSON holds too many values.")
    if len(content) > SMALL_BODY:
        parsed_size = await asyncio.to_thread(parsed_cost, content)
        await reservation.change_to(_cost_of_use(len(content), parsed_size))
