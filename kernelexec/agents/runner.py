"""A CodeTool as Anthropic's tool runner wants it. The runner refuses a blocking tool where it awaits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError

from kernelexec.agents.answers import Answer
from kernelexec.agents.prompts import TIMEOUT_MARKER
from kernelexec.agents.providers import anthropic_blocks
from kernelexec.result import CellTimeoutError


def _blocks(answer: Answer) -> Any:
    blocks: Any = anthropic_blocks(answer)
    if answer.is_error:
        raise ToolError(blocks)
    return blocks


def _given_up(error: CellTimeoutError) -> Answer:
    # The runner turns any exception into a result, so this one must still read as a timeout.
    advice = "Do not try again. Tell the user that the work did not finish."
    return Answer([TIMEOUT_MARKER, f"{error}\n{advice}"], is_error=True)


class _Adapter:
    def __init__(self, definition: Callable[[], Any], run: Callable[[object], Any]) -> None:
        self._definition = definition
        self._run = run

    def to_dict(self) -> Any:
        return self._definition()


class RunnerTool(_Adapter, BetaBuiltinFunctionTool):
    def call(self, input: object) -> Any:
        try:
            return _blocks(self._run(input))
        except CellTimeoutError as error:
            return _blocks(_given_up(error))


class AsyncRunnerTool(_Adapter, BetaAsyncBuiltinFunctionTool):
    async def call(self, input: object) -> Any:
        try:
            return _blocks(await self._run(input))
        except CellTimeoutError as error:
            return _blocks(_given_up(error))
