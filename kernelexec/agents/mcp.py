"""The code tool as an MCP server, for any transport."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Protocol, Unpack

from mcp import types
from mcp.server import Server, ServerRequestContext

from kernelexec import __version__
from kernelexec.agents.answers import Answer
from kernelexec.agents.arguments import schema
from kernelexec.agents.prompts import TOOL_NAME
from kernelexec.agents.tool import CodeTool
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.options import CallOptions
from kernelexec.api.session import AsyncSession
from kernelexec.common.text import plain
from kernelexec.config import Settings
from kernelexec.config.settings import DAY_SECONDS, IDLE_SECONDS
from kernelexec.errors import InputError, KernelExecError
from kernelexec.result import Chunk, Result

Context = ServerRequestContext[Any]
_HANDLE = {"type": "string", "description": "A handle from start_session."}
_BY_HANDLE = {"type": "object", "properties": {"session": _HANDLE}, "required": ["session"]}
# Hosts give up on a silent call after a minute or so, and a first build can take longer.
_BUILD_PATIENCE_SECONDS = 20
_PROGRESS_SECONDS = 0.5
_PROGRESS_CHARACTERS = 200


class Outlet(Protocol):
    """Gets files to the user. Each method says, for the model, where they went."""

    async def hand_over_notebook(self, session_id: str, session: AsyncSession) -> str: ...

    async def hand_over_files(self, result: Result, context: Context) -> str | None: ...


class _Progress:
    """Tells the client, at intervals, the latest that a call has written."""

    def __init__(self, context: Context) -> None:
        self.latest = "Starting the sandbox"
        self.context = context

    def hear(self, chunk: Chunk) -> None:
        if chunk.strip():
            self.latest = chunk[-2 * _PROGRESS_CHARACTERS :]  # Some of it may be terminal codes.

    async def report(self) -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            message = plain(self.latest).strip()[-_PROGRESS_CHARACTERS:]
            await self.context.session.report_progress(round(time.monotonic() - started, 2), message=message)


class McpTools:
    def __init__(
        self,
        box: AsyncInterpreter,
        outlet: Outlet,
        handlers: Mapping[str, Any],
        *,
        has_sessions: bool,
        **options: Unpack[CallOptions],
    ) -> None:
        """`handlers` are further keywords for MCP's `Server`, and `options` are for each call or session."""
        self._box = box
        self._has_sessions = has_sessions
        self._outlet = outlet
        self._options = options
        self._warming: asyncio.Task[None] | None = None
        # The host, and not this server, decides when a model has tried often enough.
        self._stateless_tool = CodeTool(box, max_retries=None, **options)
        self.server: Server[Any] = Server(
            "kernelexec",
            version=__version__,
            instructions=self._stateless_tool.instructions(),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            **handlers,
        )

    def warm(self) -> asyncio.Task[None]:
        has_failed = self._warming and self._warming.done() and self._warming.exception()
        if not self._warming or has_failed:
            self._warming = asyncio.create_task(self._box.warm())
        return self._warming

    async def _list_tools(self, _context: object, _params: object) -> types.ListToolsResult:
        offer = self._stateless_tool.offer
        code_tool = types.Tool(name=TOOL_NAME, description=self._stateless_tool.description, input_schema=schema(offer))
        if not self._has_sessions:
            return types.ListToolsResult(tools=[code_tool])
        code_tool.input_schema["properties"]["session"] = _HANDLE
        code_tool.description = (
            f"{code_tool.description}\nTo keep state, pass `session`. Variables and files then last between "
            f"calls, and each cell may run for {offer.settings.budget(session=True):g} seconds."
        )
        return types.ListToolsResult(tools=[code_tool, *_session_tools(offer.settings)])

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        progress = _Progress(context)
        reporting = asyncio.create_task(progress.report())
        try:
            await self._wait_for_image()
            progress.latest = "Running"
            answer = await self._answer(params.name, dict(params.arguments or {}), progress)
        except KernelExecError as error:
            answer = Answer.refusal(str(error))
        finally:
            reporting.cancel()
        texts = [types.TextContent(type="text", text=text) for text in answer.texts]
        images = [types.ImageContent(type="image", mime_type=kind, data=data) for kind, data in answer.images]
        return types.CallToolResult(content=[*texts, *images], is_error=answer.is_error)

    async def _wait_for_image(self) -> None:
        warming = self.warm()
        await asyncio.wait([warming], timeout=_BUILD_PATIENCE_SECONDS)
        if not warming.done():
            raise InputError(
                "Nothing ran: the sandbox image is being built, which happens once. Call again in a minute."
            )
        warming.result()

    async def _answer(self, name: str, arguments: dict[str, Any], progress: _Progress) -> Answer:
        session_id = str(arguments.pop("session", None) or "") if self._has_sessions else ""
        if name == TOOL_NAME and not session_id:
            return await self._run(CodeTool(self._box, max_retries=None, **self._options), arguments, progress)
        if not self._has_sessions or name not in (TOOL_NAME, "start_session", "export_notebook", "close_session"):
            raise InputError(f"There is no tool {name!r}.")
        if name == "start_session":
            session = await self._box.session(**self._options)
            return Answer([session.id])
        session = await self._box.attach(session_id, tools=self._options.get("tools"))
        if name == "close_session":
            await session.close()
            return Answer(["The session is closed."])
        if name == "export_notebook":
            return Answer([await self._outlet.hand_over_notebook(session_id, session)])
        return await self._run(CodeTool(session, max_retries=None), arguments, progress)

    async def _run(self, tool: CodeTool, arguments: dict[str, Any], progress: _Progress) -> Answer:
        turn_id = str(progress.context.request_id)
        answer: Answer = await tool.run(arguments, provider="mcp", turn_id=turn_id, on_output=progress.hear)
        note = await self._outlet.hand_over_files(answer.result, progress.context) if answer.result else None
        if note:
            answer.texts.append(note)
        return answer


def _session_tools(settings: Settings) -> list[types.Tool]:
    seconds = settings.keep_for if settings.state_dir else settings.idle_seconds or IDLE_SECONDS
    days = seconds / DAY_SECONDS
    idle_time = f"{days:.0f} idle days" if days >= 2 else f"{seconds:g} idle seconds"
    return [
        types.Tool(
            name="start_session",
            description=f"Starts a session for {TOOL_NAME}, and returns its handle. It expires after {idle_time}.",
            input_schema={"type": "object", "properties": {}},
        ),
        types.Tool(
            name="export_notebook",
            description="Exports a session's cells and outputs as a Jupyter notebook.",
            input_schema=_BY_HANDLE,
        ),
        types.Tool(
            name="close_session",
            description="Ends a session, with its variables and files.",
            input_schema=_BY_HANDLE,
        ),
    ]
