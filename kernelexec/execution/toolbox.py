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

from kernelexec.common.json_cost import structure_cost
from kernelexec.common.reading import explain
from kernelexec.common.sizes import MIB, size_text
from kernelexec.common.threads import background_loop, in_thread
from kernelexec.errors import InputError

# Given a tool's name and validated arguments. It refuses the call by returning False or by raising.
Hook = Callable[[str, dict[str, Any]], Any]
Tools = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]
_TOOL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_MOST_STRUCTURE_BYTES = 64 * MIB


class ToolRefusedError(Exception):
    """The call did not reach its tool. The message is for the cell."""


class _Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function) or not _TOOL_NAME.fullmatch(name) or keyword.iskeyword(name):
            raise InputError(
                f"{function!r} cannot be the tool {name!r}. A tool is a function with a plain name; "
                "tools={'name': function} gives it one."
            )
        self.function = function
        try:
            self._signature = inspect.signature(function, eval_str=True)
            parameters = self._signature.parameters
            self._validators = {key: TypeAdapter(_type_of(parameter)) for key, parameter in parameters.items()}
        except (PydanticUserError, NameError, ValueError) as error:
            raise InputError(f"The arguments of the tool {name} cannot be checked as JSON: {error}") from None
        self._heading = f"{name}{self._signature}"
        docstring = inspect.getdoc(function)
        self.description = f"{self._heading}: {docstring}" if docstring else self._heading

    def bind(self, text: bytes) -> inspect.BoundArguments:
        """Validate a JSON object of arguments, or a pair of positional and named ones."""
        if structure_cost(text) > _MOST_STRUCTURE_BYTES:
            raise ToolRefusedError(
                f"The arguments would take the host over {size_text(_MOST_STRUCTURE_BYTES)} to read."
            )
        try:
            sent = from_json(text)
            positional, named = ([], sent) if isinstance(sent, dict) else sent
            bound = self._signature.bind(*positional, **named)
        except (TypeError, ValueError) as error:
            raise ToolRefusedError(f"Bad call to {self._heading}: {error}. Send a JSON object.") from None
        for name, value in bound.arguments.items():
            try:
                bound.arguments[name] = self._validators[name].validate_python(value)
            except ValidationError as error:
                raise ToolRefusedError(f"Bad call to {self._heading}: {name}: {explain(error.errors())}") from None
        return bound


def _type_of(parameter: inspect.Parameter) -> Any:
    declared: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple[declared, ...]
    if parameter.kind is parameter.VAR_KEYWORD:
        return dict[str, declared]
    return declared


class Toolbox:
    def __init__(self, tools: Tools, hook: Hook | None = None) -> None:
        if isinstance(tools, Mapping):
            named = list(tools.items())
        else:
            named = [(getattr(function, "__name__", ""), function) for function in tools]
        self._tools = {str.__str__(name): _Tool(name, function) for name, function in named}  # Even of an enum.
        if len(self._tools) < len(named):
            raise InputError("Two tools have the same name. Use tools={'name': function} to tell them apart.")
        self._hook = hook
        self.descriptions = {name: tool.description for name, tool in self._tools.items()}
        self.loop: asyncio.AbstractEventLoop | None = None  # An async caller's, for async tools.

    async def call(self, name: str, text: bytes) -> bytes:
        """`text` and the result are JSON.

        Checking the arguments and encoding the value can run the caller's code too, such as a generator. So
        all of it is kept off the core loop, where it could delay a deadline.
        """
        if name not in self._tools:
            raise ToolRefusedError(f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}.")
        tool = self._tools[name]
        allowed = await self._ask_hook(self._hook, name, text) if self._hook else None

        def start() -> Any:
            bound = allowed or tool.bind(text)
            value = tool.function(*bound.args, **bound.kwargs)
            return value if inspect.iscoroutine(value) else _encoded(value)

        started = await in_thread(start)
        return started if isinstance(started, bytes) else await in_thread(_encoded, await self._finish(started))

    async def _ask_hook(self, hook: Hook, name: str, text: bytes) -> inspect.BoundArguments:
        bound = await in_thread(self._tools[name].bind, text)
        verdict = await in_thread(hook, name, dict(bound.arguments))
        if (await self._finish(verdict) if inspect.iscoroutine(verdict) else verdict) is False:
            raise ToolRefusedError(f"The call to {name} was refused by the host.")
        return bound

    async def _finish(self, work: Coroutine[Any, Any, Any]) -> Any:
        loop = self.loop if self.loop and self.loop.is_running() else background_loop("tools")
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_contained(work), loop))


def _encoded(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null", fallback=_as_json_type)


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    """A tool that exits, or cancels itself, fails its own call and not the loop that it shares."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RuntimeError(repr(error)) from None


def _as_json_type(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and pandas values.
        return value.tolist()
    raise TypeError(f"its result holds a {type(value).__name__}, which is not JSON")
