"""The bodies of answers, and the limit on what a request's JSON may hold."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from kernelexec.common.json_cost import structure_cost
from kernelexec.common.pieces import Body, InBase64
from kernelexec.common.sizes import KIB, MIB
from kernelexec.export.redaction import Redactor
from kernelexec.result import Result
from kernelexec.server.request_memory import RESERVATION_KEY
from kernelexec.server.streaming import StreamedResponse

SMALL_BODY = 64 * KIB
MOST_STRUCTURE_BYTES = 32 * MIB  # Enough to name 100,000 files.
_BATCH_BYTES = MIB
_EMPTY_DATA = b'"data":""'


def body_response(body: Body, media_type: str, headers: dict[str, str] | None = None) -> Response:
    if body.is_small:
        return Response(body.whole(), headers=headers, media_type=media_type)
    headers = {**(headers or {}), "Content-Length": str(body.size)}
    return StreamedResponse(body.pieces(), media_type, headers=headers)


async def encoding_response(request: Request, pieces: Iterator[bytes], media_type: str) -> Response:
    """For a body that is encoded as it is sent, off the loop."""
    first = await asyncio.to_thread(_next_batch, pieces)
    if len(first) < _BATCH_BYTES:
        return Response(first, media_type=media_type)
    request.scope[RESERVATION_KEY].for_download()
    return StreamedResponse(_batches(first, pieces), media_type)


async def _batches(batch: bytes, pieces: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    while batch:
        yield batch
        batch = await asyncio.to_thread(_next_batch, pieces)


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= _BATCH_BYTES:
            break
    return b"".join(batch)


async def holds_too_many_values(encoded: bytes) -> bool:
    """Of JSON from a client."""
    return len(encoded) > SMALL_BODY and await asyncio.to_thread(structure_cost, encoded) > MOST_STRUCTURE_BYTES


def as_json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def json_response(value: Any, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    response = body_response(Body(as_json(value)), "application/json", headers)
    response.status_code = status
    return response


def result_parts(result: Result) -> list[bytes | InBase64]:
    """The JSON of `Result.to_dict`."""
    described = replace(result, attachments=[]).to_dict()
    if result.secrets:
        written = [result.outputs, described["details"]["tool_calls"]]
        described["details"]["env_shown"] = _secrets_shown(result.secrets, written)
    parts: list[bytes | InBase64] = [b'{"output":', as_json(described["output"])]
    parts += [b',"details":', as_json(described["details"]), b',"attachments":[']
    for number, attachment in enumerate(result.attachments):
        before, _, after = as_json(replace(attachment, data=b"").to_dict()).rpartition(_EMPTY_DATA)
        parts += [b"," if number else b"", before, b'"data":"', InBase64(attachment.data), b'"', after]
    return [*parts, b"]}"]


def _secrets_shown(secrets: dict[str, str], written: Any) -> dict[str, str]:
    """The variables that the cell has given away already, so that the client's notebook can leave them out."""
    before = as_json(written)
    after = as_json(Redactor(secrets).value(written))
    marks = {name: f"[env:{name}]".encode() for name in secrets}
    return {name: secrets[name] for name, mark in marks.items() if after.count(mark) > before.count(mark)}
