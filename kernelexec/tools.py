"""Functions of the host that a cell may call."""

from __future__ import annotations

import asyncio
import inspect
import keyword
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from .config import explain
from .errors import InputError
from .threads import background_loop, in_thread

# Given a tool's name and validated arguments. It refuses the call by returning False or by raising.
Hook = Callable[[str, dict[str, Any]], Any]
Tools = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]


class ToolRefusedError(Exception):
    """The call did not reach its tool. The message is for the cell."""


class Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if (
            not callable(function)
            or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII)
            or keyword.iskeyword(name)
        ):
            raise InputError(
                f"{function!r} cannot be the tool {name!r}. A tool is a function with a plain name; "
                "tools={'name': function} gives it one."
            )
        self.name, self.function = name, function
        try:
            self.signature = inspect.signature(function, eval_str=True)
            self._checks = {p.name: TypeAdapter(_kind(p)) for p in self.signature.parameters.values()}
        except (PydanticUserError, NameError, ValueError) as error:
            raise InputError(f"The arguments of the tool {name} cannot be checked as JSON: {error}") from None

    @property
    def description(self) -> str:
        return f"{self.name}{self.signature}: {inspect.getdoc(self.function) or ''}".removesuffix(": ")

    def bind(self, text: bytes) -> inspect.BoundArguments:
        """Validate a JSON object of arguments, or a pair of positional and named ones."""
        place = "arguments"
        try:
            sent = from_json(text)
            positional, named = ([], sent) if isinstance(sent, dict) else sent
            bound = self.signature.bind(*positional, **named)
            for place, value in bound.arguments.items():
                bound.arguments[place] = self._checks[place].validate_python(value)
        except ValidationError as error:
            raise ToolRefusedError(
                f"Bad call to {self.name}{self.signature}: {place}: {explain(error.errors())}"
            ) from None
        except (TypeError, ValueError) as error:
            raise ToolRefusedError(
                f"Bad call to {self.name}{self.signature}: {error}. Send a JSON object."
            ) from None
        return bound


def _kind(parameter: inspect.Parameter) -> Any:
    kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple[kind, ...]
    return dict[str, kind] if parameter.kind is parameter.VAR_KEYWORD else kind


class Toolbox:
    def __init__(self, tools: Tools, hook: Hook | None = None) -> None:
        named = (
            list(tools.items())
            if isinstance(tools, Mapping)
            else [(getattr(f, "__name__", ""), f) for f in tools]
        )
        self.tools = {name: Tool(name, function) for name, function in named}
        if len(self.tools) < len(named):
            raise InputError("Two tools have the same name. Use tools={'name': function} to tell them apart.")
        self._hook = hook
        # Async tools run on the loop of an async caller, where their clients and locks live.
        self.loop: asyncio.AbstractEventLoop | None = None

    async def call(self, name: str, text: bytes) -> bytes:
        if not (tool := self.tools.get(name)):
            raise ToolRefusedError(f"There is no tool {name!r}. The tools are: {', '.join(self.tools)}.")
        bound = tool.bind(text)
        if self._hook and await self._run(self._hook, name, dict(bound.arguments)) is False:
            raise ToolRefusedError(f"The call to {name} was refused by the host.")
        return to_json(
            await self._run(tool.function, *bound.args, **bound.kwargs), inf_nan_mode="null", fallback=_plain
        )

    async def _run(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            value = function(*positional, **named)
        else:
            value = await in_thread(lambda: function(*positional, **named))
        if not inspect.iscoroutine(value):
            return value
        loop = self.loop if self.loop and self.loop.is_running() else background_loop("tools")
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_contained(value), loop))


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    """A tool that exits, or cancels itself, fails its own call and not the loop that it shares."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RuntimeError(repr(error)) from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and pandas values.
        return value.tolist()
    raise TypeError(f"its result holds a {type(value).__name__}, which is not JSON")
