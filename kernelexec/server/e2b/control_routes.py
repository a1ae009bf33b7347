"""The routes that take the API key."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.errors import InputError
from kernelexec.server.bodies import json_response
from kernelexec.server.e2b import models
from kernelexec.server.e2b.sandbox import Sandbox, not_found
from kernelexec.server.e2b.sandboxes import sandboxes_of
from kernelexec.server.wire_protocol import parsed, unsupported

_PAGE_SIZE = 100
_Listed = tuple[float, dict[str, Any]]  # Where it sorts, and itself.


def _any(request: Request) -> Sandbox:
    return sandboxes_of(request).find(request.path_params["id"])


def _running(request: Request) -> Sandbox:
    sandbox = _any(request)
    if not sandbox.is_running:
        raise HTTPException(HTTPStatus.NOT_FOUND, not_found(sandbox.record.id))
    return sandbox


def _done() -> Response:
    return Response(status_code=HTTPStatus.NO_CONTENT)


async def _create(request: Request) -> Response:
    body = parsed(models.NewSandbox, await request.body())
    sandbox = await sandboxes_of(request).create(body, request.headers.get("idempotency-key"))
    return json_response(sandbox.access(request), HTTPStatus.CREATED)


async def _describe(request: Request) -> Response:
    sandbox = _any(request)
    return json_response(sandbox.describe() | sandbox.access(request))


async def _kill(request: Request) -> Response:
    await sandboxes_of(request).kill(_any(request))
    return _done()


async def _set_timeout(request: Request) -> Response:
    body = parsed(models.Timeout, await request.body())
    sandboxes_of(request).set_end(_running(request), body.timeout)
    return _done()


async def _connect(request: Request) -> Response:
    body = parsed(models.Connect, await request.body())
    if body.cpu_count is not None or body.memory_mb is not None:
        raise unsupported("resizing a sandbox. Take a snapshot, and create a new one from it")
    sandbox = _any(request)
    was_paused = not sandbox.is_running
    await sandboxes_of(request).resume(sandbox, body.timeout)
    if was_paused and body.memory is False:
        await sandbox.session.reset()
    return json_response(sandbox.access(request), HTTPStatus.CREATED if was_paused else HTTPStatus.OK)


async def _pause(request: Request) -> Response:
    body = parsed(models.Pause, await request.body())
    await sandboxes_of(request).pause(_any(request), keeps_memory=body.memory is not False)
    return _done()


async def _fork(request: Request) -> Response:
    body = parsed(models.Fork, await request.body())
    branches = await sandboxes_of(request).fork(_running(request), body.count, body.timeout)
    return json_response([{"sandbox": branch.access(request)} for branch in branches], HTTPStatus.CREATED)


def _snapshot_info(record: models.SnapshotRecord) -> dict[str, Any]:
    return {"snapshotID": record.id, "names": [record.name] if record.name else []}


async def _take_snapshot(request: Request) -> Response:
    body = parsed(models.NewSnapshot, await request.body())
    record = await sandboxes_of(request).snapshots.create(_running(request), body)
    return json_response(_snapshot_info(record), HTTPStatus.CREATED)


async def _remove_snapshot(request: Request) -> Response:
    snapshots = sandboxes_of(request).snapshots
    record = snapshots.get(request.path_params["name"])
    if record is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, "The snapshot was not found.")
    snapshots.remove(record)
    return _done()


def _in_query(request: Request, name: str, convert: Callable[[str], float], default: float) -> float:
    try:
        return convert(request.query_params[name]) if request.query_params.get(name) else default
    except ValueError:
        raise InputError(f"Bad request: {name} is not valid.") from None


def _page(request: Request, items: Sequence[_Listed]) -> Response:
    """The newest first, by default. A page's token is a place in time, so nothing is skipped as others go."""
    direction = 1 if request.query_params.get("order") == "asc" else -1
    after = _in_query(request, "nextToken", float, float("-inf"))
    size = max(1, int(_in_query(request, "limit", int, _PAGE_SIZE)))
    placed = [(direction * moment, item) for moment, item in items if direction * moment > after]
    placed.sort(key=lambda entry: entry[0])
    headers = {"X-Next-Token": repr(placed[size - 1][0])} if len(placed) > size else None
    return json_response([item for _, item in placed[:size]], headers=headers)


async def _list(request: Request) -> Response:
    query = request.query_params
    all_states = "running,paused" if request.url.path.startswith("/v2/") else "running"
    states = (",".join(query.getlist("state")) or all_states).split(",")
    metadata = {unquote(name): unquote(value) for name, value in parse_qsl(query.get("metadata", ""), True)}
    since = _in_query(request, "startedAfter", lambda text: datetime.datetime.fromisoformat(text).timestamp(), 0)
    found = []
    for sandbox in sandboxes_of(request).all():
        record, described = sandbox.record, sandbox.describe()
        is_of_template = query.get("template", record.template) == record.template
        has_metadata = metadata.items() <= record.metadata.items()
        if described["state"] in states and has_metadata and is_of_template and record.started_at >= since:
            found.append((record.started_at, described))
    return _page(request, found)


async def _list_snapshots(request: Request) -> Response:
    snapshots = sandboxes_of(request).snapshots
    query = request.query_params
    records = filter(None, [snapshots.get(query["name"])]) if "name" in query else snapshots.all()
    wanted = [record for record in records if query.get("sandboxID", record.sandbox_id) == record.sandbox_id]
    return _page(request, [(record.created_at, _snapshot_info(record)) for record in wanted])


ROUTES = [
    *(Route(f"{version}/sandboxes", _create, methods=["POST"]) for version in ("", "/v2")),
    *(Route(f"{version}/sandboxes", _list) for version in ("", "/v2")),
    *(Route(f"{version}/sandboxes/{{id}}/connect", _connect, methods=["POST"]) for version in ("", "/v2")),
    Route("/sandboxes/{id}/resume", _connect, methods=["POST"]),
    Route("/sandboxes/{id}", _describe),
    Route("/sandboxes/{id}", _kill, methods=["DELETE"]),
    Route("/sandboxes/{id}/timeout", _set_timeout, methods=["POST"]),
    Route("/sandboxes/{id}/pause", _pause, methods=["POST"]),
    Route("/sandboxes/{id}/fork", _fork, methods=["POST"]),
    Route("/sandboxes/{id}/snapshots", _take_snapshot, methods=["POST"]),
    Route("/snapshots", _list_snapshots),
    Route("/templates/{name:path}", _remove_snapshot, methods=["DELETE"]),
]
