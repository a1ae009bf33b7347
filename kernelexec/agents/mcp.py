"""The code tool as an MCP server, for any transport."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from mcp import types
from mcp.server import Server, ServerRequestContext

from .. import __version__
from ..errors import InputError, KernelExecError
from ..interpreter import AsyncInterpreter
from ..result import Chunk, Result
from ..session import AsyncSession
from ..text import plain
from . import wording
from .answers import Answer
from .handles import Handles
from .tool import CodeTool

_HANDLE = {"type": "string", "description": "A handle from start_session."}
_BY_HANDLE = {"type": "object", "properties": {"session": _HANDLE}, "required": ["session"]}
# Hosts give up on a silent call after a minute or so, and a first build can take longer.
_BUILD_PATIENCE = 20


class Outlet(Protocol):
    """Gets files to the user. Each method says, for the model, where they went."""

    async def hand_over_notebook(self, handle: str, session: AsyncSession) -> str: ...

    async def hand_over_files(self, result: Result, context: ServerRequestContext[Any]) -> str | None: ...


class McpTools:
    def __init__(
        self,
        box: AsyncInterpreter,
        handles: Handles | None,
        outlet: Outlet,
        handlers: Mapping[str, Any],
        **options: Any,
    ) -> None:
        """`handlers` are further keywords for MCP's `Server`, and `options` for each call or session."""
        self._box = box
        self._handles = handles
        self._outlet = outlet
        self._options = options
        self._warming: asyncio.Task[None] | None = None
        self._described = self._tool(box)
        self.server: Server[Any] = Server(
            "kernelexec",
            version=__version__,
            instructions=self._described.instructions(),
            on_list_tools=self._list,
            on_call_tool=self._call,
            **handlers,
        )

    def _tool(self, target: AsyncInterpreter | AsyncSession) -> CodeTool:
        # The host, and not this server, decides when a model has tried often enough.
        return CodeTool(target, max_retries=None, **(self._options if target is self._box else {}))

    def warm(self) -> asyncio.Task[None]:
        if not self._warming or (self._warming.done() and self._warming.exception()):
            self._warming = asyncio.create_task(self._box.warm())
        return self._warming

    async def _list(self, _context: object, _params: object) -> types.ListToolsResult:
        offer = self._described.offer
        description, schema = self._described.description, wording.parameters(offer)
        others = []
        if self._handles is not None:
            schema["properties"]["session"] = _HANDLE
            description += (
                "\nTo keep state, pass `session`. Variables and files then last between calls, and each cell "
                f"may run for {offer.settings.budget(session=True):g} seconds."
            )
            starting = (
                f"Starts a session for {wording.TOOL_NAME}, and returns its handle. "
                f"It expires after {self._handles.idle_seconds:g} idle seconds."
            )
            others = [
                types.Tool(
                    name="start_session",
                    description=starting,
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
        return types.ListToolsResult(
            tools=[types.Tool(name=wording.TOOL_NAME, description=description, input_schema=schema), *others]
        )

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        started, news = time.monotonic(), ["Starting the sandbox"]

        async def report() -> None:
            while True:
                await asyncio.sleep(0.5)
                await context.session.report_progress(
                    round(time.monotonic() - started, 2), message=plain(news[0]).strip()[-200:]
                )

        def hear(chunk: Chunk) -> None:
            news[0] = chunk[-400:] if chunk.strip() else news[0]

        reporting = asyncio.create_task(report())
        try:
            done, _ = await asyncio.wait([self.warm()], timeout=_BUILD_PATIENCE)
            if not done:
                raise InputError(
                    "Nothing ran: the sandbox image is being built, which happens once. Call again in a minute."
                )
            done.pop().result()
            news[0] = "Running"
            answer = await self._answer(params.name, dict(params.arguments or {}), context, hear)
        except KernelExecError as error:
            answer = Answer([str(error)], True)
        finally:
            reporting.cancel()
        texts = [types.TextContent(type="text", text=text) for text in answer.texts]
        images = [types.ImageContent(type="image", mime_type=kind, data=data) for kind, data in answer.images]
        return types.CallToolResult(content=[*texts, *images], is_error=answer.is_error)

    async def _answer(
        self,
        name: str,
        arguments: dict[str, Any],
        context: ServerRequestContext[Any],
        hear: Callable[[Chunk], None],
    ) -> Answer:
        async def run(target: AsyncInterpreter | AsyncSession) -> Answer:
            answer: Answer = await self._tool(target).run(
                arguments, provider="mcp", turn_id=str(context.request_id), on_output=hear
            )
            note = await self._outlet.hand_over_files(answer.result, context) if answer.result else None
            if note:
                answer.texts.append(note)
            return answer

        handle = str(arguments.pop("session", None) or "") if self._handles is not None else ""
        if name == wording.TOOL_NAME and not handle:
            return await run(self._box)
        if self._handles is None or name not in (
            wording.TOOL_NAME,
            "start_session",
            "export_notebook",
            "close_session",
        ):
            raise InputError(f"There is no tool {name!r}.")
        if name == "start_session":
            return Answer([await self._handles.add(self._box.session(**self._options))])
        with self._handles.use(handle) as session:
            if name == "close_session":
                await self._handles.close(handle)
                return Answer(["The session is closed."])
            return (
                Answer([await self._outlet.hand_over_notebook(handle, session)])
                if name == "export_notebook"
                else await run(session)
            )
