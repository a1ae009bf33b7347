"""Reads a request's body whole, unless it is past a limit or the server has no memory for it."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request

from kernelexec.common.json_cost import structure_cost, text_cost
from kernelexec.common.sizes import MIB, size_text
from kernelexec.server.bodies import MOST_STRUCTURE_BYTES, SMALL_BODY
from kernelexec.server.request_memory import Reservation

_BYTES_BETWEEN_LOOKS = MIB


@dataclass(frozen=True)
class Expected:
    """What is known of a body from its request's head."""

    size: int  # 0 if it is not given.
    most_bytes: int
    is_json: bool


def _cost_in_memory(size: int, parsed_size: int) -> int:
    """The body and a copy of its files. For JSON, also its text and the values that are parsed from that."""
    return 2 * size + 2 * parsed_size


async def read_body(request: Request, expected: Expected, reservation: Reservation) -> bytes:
    """Before any route, which would parse it before it could be refused."""
    async with contextlib.aclosing(_pieces_of(request, expected)) as pieces:
        try:
            content = await _gathered(pieces, expected, reservation)
        except HTTPException:
            # A client that sends it all before it reads would see a reset connection, and not the refusal.
            async for _ in pieces:
                pass
            raise
    if expected.is_json and len(content) > SMALL_BODY:
        await _check_json(content, reservation)
    reservation.release()  # The route parses it in this turn of the loop, before another request can look.
    return content


async def _pieces_of(request: Request, expected: Expected) -> AsyncGenerator[bytes, None]:
    _check_size(expected.size, expected)
    size = 0
    async for piece in request.stream():
        size += len(piece)
        _check_size(size, expected)
        yield piece


def _check_size(size: int, expected: Expected) -> None:
    if size > expected.most_bytes:
        limit = f"this server's limit of {size_text(expected.most_bytes)}"
        message = f"The request's body is over {limit}." if expected.most_bytes else "This path takes no body."
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


async def _gathered(pieces: AsyncIterator[bytes], expected: Expected, reservation: Reservation) -> bytes:
    next_look = SMALL_BODY
    with io.BytesIO() as body:
        async for piece in pieces:
            body.write(piece)
            size = body.tell()
            if size > next_look:
                next_look = size + _BYTES_BETWEEN_LOOKS
                whole_size = max(size, expected.size)
                parsed_size = whole_size if expected.is_json else 0
                await reservation.for_body(_cost_in_memory(whole_size, parsed_size), held=size)
        return body.getvalue()


async def _check_json(content: bytes, reservation: Reservation) -> None:
    of_structure, of_text = await asyncio.to_thread(lambda: (structure_cost(content), text_cost(content)))
    if of_structure > MOST_STRUCTURE_BYTES:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "Bad request: its JSON holds too many values.")
    await reservation.for_body(_cost_in_memory(len(content), of_structure + of_text), held=len(content))
