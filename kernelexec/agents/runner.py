"""A CodeTool as Anthropic's tool runner wants it. The runner refuses a blocking tool where it awaits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError

from ..errors import CellTimeoutError
from .answers import Answer
from .providers import anthropic_blocks
from .wording import TIMEOUT_MARKER

if TYPE_CHECKING:
    from .tool import CodeTool


def _blocks(answer: Answer) -> Any:
    blocks: Any = anthropic_blocks(answer)
    if answer.is_error:
        raise ToolError(blocks)
    return blocks


def _given_up(error: CellTimeoutError) -> Answer:
    # The runner turns any exception into a result, so this one must still read as a timeout.
    return Answer(
        [TIMEOUT_MARKER, f"{error}\nDo not try again. Tell the user that the work did not finish."], True
    )


class _Adapter:
    def __init__(self, tool: CodeTool) -> None:
        self._tool = tool

    def to_dict(self) -> Any:
        return self._tool.definition("anthropic")


class RunnerTool(_Adapter, BetaBuiltinFunctionTool):
    def call(self, input: object) -> Any:
        try:
            return _blocks(self._tool.run(input))
        except CellTimeoutError as error:
            return _blocks(_given_up(error))


class AsyncRunnerTool(_Adapter, BetaAsyncBuiltinFunctionTool):
    async def call(self, input: object) -> Any:
        try:
            return _blocks(await self._tool.run(input))
        except CellTimeoutError as error:
            return _blocks(_given_up(error))
