"""What each of Jupyter's requests does to a session."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from kernelexec import __version__
from kernelexec.api import jupyter_messages
from kernelexec.api.jupyter_messages import Content
from kernelexec.api.portal import OnOutput
from kernelexec.api.session import AsyncSession
from kernelexec.errors import InputError, KernelExecError
from kernelexec.execution.source import Extras, Source
from kernelexec.result import Chunk, Result
from kernelexec.server.jupyter.frames import ClientMessage
from kernelexec.server.records import Record
from kernelexec.server.service import Service
from kernelexec.server.streaming import RunningCell

PROTOCOL_VERSION = "5.3"
Publish = Callable[[str, Content], Awaitable[None]]
_MOST_EXPRESSIONS = 100
_FIXED_REPLIES: dict[str, Content] = {
    "comm_info_request": {"status": "ok", "comms": {}},
    "history_request": {"status": "ok", "history": []},
    "is_complete_request": {"status": "unknown"},
}


class KernelRecord(Record):
    name: str
    language: str
    session_id: str
    execution_count: int = 0


class Answerer:
    def __init__(self, service: Service, record: KernelRecord) -> None:
        self._service = service
        self._record = record

    @property
    def _session(self) -> AsyncSession:
        return self._service.session(self._record.session_id)

    async def answer(self, message: ClientMessage, publish: Publish) -> Content:
        """Return the content of its reply."""
        content = message.content
        match message.kind:
            case "execute_request":
                return await self._execute(content, publish)
            case "kernel_info_request":
                return self._kernel_info()
            case "complete_request":
                code, cursor = _place_in(content)
                return jupyter_messages.complete_reply(cursor, await self._session.complete(code, cursor))
            case "inspect_request":
                return jupyter_messages.inspect_reply(await self._session.inspect(*_place_in(content)))
            case "interrupt_request":
                await self._session.interrupt()
                return {"status": "ok"}
            case "shutdown_request":  # As in stock Jupyter, which then starts a new kernel.
                await self._session.reset()
                self._record.execution_count = 0
                return {"status": "ok", "restart": bool(content.get("restart"))}
            case kind if kind in _FIXED_REPLIES:
                return _FIXED_REPLIES[kind]
        raise InputError(f"kernelexec does not support {message.kind:.100}.")

    def _kernel_info(self) -> Content:
        return {
            "status": "ok",
            "protocol_version": PROTOCOL_VERSION,
            "implementation": jupyter_messages.IMPLEMENTATION,
            "implementation_version": __version__,
            "language_info": jupyter_messages.language_info(self._record.language),
            "banner": jupyter_messages.BANNER,
            "help_links": [],
            "debugger": False,
            "supported_features": [],
        }

    async def _run(self, code: object, on_output: OnOutput | None) -> Result:
        extras = Extras(seconds=self._service.longest_cell_seconds, attaches=False, table_cells=0)
        source = replace(Source.checked(code), extras=extras)
        return await self._service.run_cell(self._session, source, on_output)

    async def _execute(self, content: Content, publish: Publish) -> Content:
        code = content.get("code", "")
        is_silent = bool(content.get("silent"))
        if not is_silent and content.get("store_history", True):
            self._record.execution_count += 1
        count = self._record.execution_count

        async def show(kind: str, shown: Content) -> None:
            if not (is_silent and kind in ("execute_input", "execute_result")):
                await publish(kind, shown)

        await show("execute_input", {"code": code, "execution_count": count})
        failure = None
        with contextlib.closing(RunningCell(lambda on_output: self._run(code, on_output))) as cell:
            async for event in cell.gathered_events():
                if isinstance(event, Chunk):
                    await show(*jupyter_messages.output_message(event, count))
                elif isinstance(event, Result):
                    failure = jupyter_messages.failure_in(event)
                else:
                    failure = jupyter_messages.failure_from(event)
                    await show("error", failure)
        reply = jupyter_messages.execute_reply(count, failure)
        expressions = content.get("user_expressions")
        if isinstance(expressions, dict) and not failure:
            named = list(expressions.items())[:_MOST_EXPRESSIONS]
            reply["user_expressions"] = {name: await self._evaluate(expression) for name, expression in named}
        return reply

    async def _evaluate(self, expression: object) -> Content:
        try:
            result = await self._run(expression, None)
        except KernelExecError as error:
            return {"status": "error", **jupyter_messages.failure_from(error)}
        failure = jupyter_messages.failure_in(result)
        if failure:
            return {"status": "error", **failure}
        nothing: dict[str, Any] = {"data": {"text/plain": "None"}, "metadata": {}}
        value = next((output for output in reversed(result.outputs) if "data" in output), nothing)
        return {"status": "ok", "data": value["data"], "metadata": value["metadata"]}


def _place_in(content: Content) -> tuple[str, int]:
    code = str(content.get("code", ""))
    cursor = content.get("cursor_pos")
    return code, cursor if isinstance(cursor, int) else len(code)
