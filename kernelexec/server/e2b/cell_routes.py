"""The routes of `run_code` and its contexts. Each context is a kernel of its own."""

from __future__ import annotations

import asyncio
import errno
import posixpath
from collections.abc import AsyncGenerator
from dataclasses import replace
from http import HTTPStatus

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.api.portal import OnOutput
from kernelexec.config import values
from kernelexec.errors import InputError, KernelExecError
from kernelexec.execution.source import Extras, Source
from kernelexec.result import Chunk, ErrorInfo, Result
from kernelexec.server import sandbox_files
from kernelexec.server.bodies import json_response
from kernelexec.server.e2b import results
from kernelexec.server.e2b.models import HOME, Context
from kernelexec.server.e2b.sandbox import Sandbox, sandbox_of
from kernelexec.server.sandbox_files import FileError
from kernelexec.server.streaming import BreakOffError, RunningCell, StreamedResponse
from kernelexec.server.wire_protocol import parsed

_TABLE_CELLS = 1_000_000
_REFUSAL_SECONDS = 0.2  # The JS SDK waits only so long for the headers as it would for any request.


class _Execute(BaseModel):
    code: str
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


def _kernel_name(context_id: str, context: Context) -> str:
    """A default context is its language's own kernel in the session."""
    return "" if context.is_default else context_id


def _source_for(body: _Execute, sandbox: Sandbox, context_id: str) -> Source:
    context = sandbox.context(context_id)
    try:
        variables = values.variables(body.env_vars or {})
    except ValueError as error:
        raise InputError(f"Bad request: env_vars: {error}.") from None
    extras = Extras(
        context=_kernel_name(context_id, context),
        folder=context.folder,
        env=variables,
        seconds=sandbox.service.longest_cell_seconds,
        attaches=False,
        table_cells=sandbox.service.limit_or("max_table_cells", _TABLE_CELLS),
        imitates_e2b=True,
    )
    return replace(Source.checked(body.code), extras=extras)


async def _execute(request: Request) -> Response:
    sandbox = sandbox_of(request)
    body = parsed(_Execute, await request.body())
    if body.language and body.context_id:
        raise InputError("Only one of context_id or language can be provided")
    context_id = body.context_id or sandbox.default_context(sandbox.language_named(body.language))
    context = sandbox.context(context_id)
    source = _source_for(body, sandbox, context_id)

    async def run(on_output: OnOutput | None) -> Result:
        return await sandbox.service.run_cell(sandbox.session, source, on_output, language=context.language)

    def end() -> None:
        cell.close()
        sandbox.cells.discard(cell)

    cell = RunningCell(run)
    sandbox.cells.add(cell)
    try:
        first = await cell.first_event(_REFUSAL_SECONDS)
        if isinstance(first, KernelExecError):
            raise first
    except BaseException:
        end()
        raise
    context.execution_count += 1
    sandbox.has_new_counts = True
    return StreamedResponse(_lines(sandbox, cell, context.execution_count), "application/x-ndjson", end)


async def _lines(sandbox: Sandbox, cell: RunningCell, execution_count: int) -> AsyncGenerator[bytes, None]:
    """No line keeps the connection alive, as the SDK's timeout is one between two lines."""
    yield results.line("number_of_executions", execution_count=execution_count)
    async for event in cell.gathered_events():
        if isinstance(event, Chunk):
            yield await asyncio.to_thread(results.lines_for, event) if event.output else results.lines_for(event)
        elif isinstance(event, Result):
            yield results.error_line(event.error) if event.error else b""
        elif sandbox.is_running:
            yield results.error_line(ErrorInfo(type(event).__name__, str(event)))
        else:
            raise BreakOffError
    yield results.line("end_of_execution")


def _described(context_id: str, context: Context) -> dict[str, str]:
    return {"id": context_id, "language": context.language, "cwd": context.folder}


async def _list_contexts(request: Request) -> Response:
    return json_response([_described(*entry) for entry in sandbox_of(request).record.contexts.items()])


async def _add_context(request: Request) -> Response:
    sandbox = sandbox_of(request)
    body = parsed(_NewContext, await request.body())
    context = Context(language=sandbox.language_named(body.language), folder=posixpath.join(HOME, body.cwd or HOME))
    try:
        await sandbox_files.ask(sandbox.session, "make_folder", context.folder)
    except FileError as error:
        if error.errno != errno.EEXIST:
            raise InputError(f"The context cannot start in {error}.") from None
    return json_response(_described(sandbox.add_context(context), context))


async def _end_kernel(sandbox: Sandbox, context_id: str, context: Context) -> None:
    name = _kernel_name(context_id, context)
    await sandbox_files.forward(sandbox.session, "end_context", language=context.language, context=name)


async def _restart_context(request: Request) -> Response:
    sandbox, context_id = sandbox_of(request), request.path_params["context"]
    context = sandbox.context(context_id)
    context.execution_count = 0
    await _end_kernel(sandbox, context_id, context)
    return Response(status_code=HTTPStatus.NO_CONTENT)


async def _remove_context(request: Request) -> Response:
    sandbox, context_id = sandbox_of(request), request.path_params["context"]
    context = sandbox.context(context_id)
    del sandbox.record.contexts[context_id]
    sandbox.save()
    await _end_kernel(sandbox, context_id, context)
    return Response(status_code=HTTPStatus.NO_CONTENT)


ROUTES = [
    Route("/execute", _execute, methods=["POST"]),
    Route("/contexts", _list_contexts),
    Route("/contexts", _add_context, methods=["POST"]),
    Route("/contexts/{context}", _remove_context, methods=["DELETE"]),
    Route("/contexts/{context}/restart", _restart_context, methods=["POST"]),
]
