"""`CodeTool`: one function for the model, over an interpreter or a session."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Literal, Unpack

from kernelexec.agents import prompts, providers
from kernelexec.agents.answers import LIMITS, Answer, answer_to
from kernelexec.agents.arguments import Arguments, read_arguments, usage
from kernelexec.api.blocking import Interpreter, Session
from kernelexec.api.inputs import check_files
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.options import CallOptions
from kernelexec.api.portal import OnOutput, run_without_loop
from kernelexec.api.session import AsyncSession
from kernelexec.common.threads import off_loop
from kernelexec.errors import ClosedError, InputError, PackageError, SnapshotError
from kernelexec.result import CellTimeoutError, Result, Status

_log = logging.getLogger("kernelexec.agents")
_OUTPUT_IN_ERROR = 2000  # Characters.


class CodeTool:
    """Gives a model one function, `code_interpreter`, and answers its calls in its provider's shape.

    Over an async interpreter or session, `handle`, `handle_all` and `run` are awaited.

    Args:
        target: An interpreter, so that each call starts afresh, or a session, so that state is kept.
        on_timeout: With `"retry"` the model may try again after a timeout. With `"raise"` it may not.
        max_retries: How many times in a row it may try again. None is no limit.
        max_calls: After this many calls, the model is told to answer with what it has.
        on_result: Is given each cell's `Result`, with its attachments.
        **options: Over an interpreter, keywords for each `run`, such as `files`, `tools` and `timeout`.

    Attributes:
        offer: The settings, languages, packages and tools that the model's cells get.
        last_result: The latest cell's `Result`, or None.

    Example:
        >>> with kernelexec.Interpreter() as box:
        ...     tool = CodeTool(box)
        ...     tool.handle({"type": "tool_use", "id": "1", "name": "code_interpreter", "input": {"code": "6 * 7"}})
        {'type': 'tool_result', 'tool_use_id': '1', 'content': [{'type': 'text', 'text': '42\\n'}], 'is_error': False}
    """

    def __init__(
        self,
        target: Interpreter | Session | AsyncInterpreter | AsyncSession,
        *,
        on_timeout: Literal["retry", "raise"] = "retry",
        max_retries: int | None = 2,
        max_calls: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> None:
        self._target = target.aio if isinstance(target, Interpreter | Session) else target
        if not isinstance(self._target, AsyncInterpreter | AsyncSession):
            raise InputError(f"CodeTool takes an interpreter or a session, not {type(target).__name__}.")
        if on_timeout not in ("retry", "raise"):
            raise InputError(f"on_timeout must be 'retry' or 'raise', not {on_timeout!r}.")
        self._is_session = isinstance(self._target, AsyncSession)
        if self._is_session and options:
            raise InputError(
                f"Give {min(options)} to box.session(), as a session's settings are fixed when it is made."
            )
        self._options: dict[str, Any] = dict(options)
        if "files" in options:
            self._options["files"] = check_files(options["files"])
        self._max_calls = max_calls
        self._max_retries = 0 if on_timeout == "raise" else max_retries
        self._on_result = on_result
        offered = {name: value for name, value in self._options.items() if name not in ("files", "on_tool_call")}
        self.offer = self._target.offer_now(**offered)
        self.last_result: Result | None = None
        self.reset()

    def reset(self) -> None:
        """Begin a new run: the counts of calls and of timeouts start again. A session keeps its state."""
        self._calls = 0
        self._timeouts_in_a_row = 0

    @property
    def description(self) -> str:
        """What the model is told of the tool. It is written from the settings that are enforced."""
        files = self._target.uploaded if isinstance(self._target, AsyncSession) else self._options.get("files", ())
        text = prompts.describe(self.offer, list(files), session=self._is_session)
        return text if self._max_calls is None else f"{text}\nIt can be called at most {self._max_calls} times."

    def definition(self, provider: providers.Provider = "anthropic") -> dict[str, Any]:
        """Return the entry for a request's `tools`.

        Args:
            provider: `"anthropic"`, `"openai"` for the Responses API, or `"openai-chat"` for Chat Completions.
        """
        return providers.definition(provider, self.description, self.offer)

    def instructions(self) -> str:
        """Return text for a system prompt: to compute with the tool, in cells that fit the deadline."""
        return prompts.instructions(self.offer, session=self._is_session)

    def handle(self, tool_call: Any, *, turn_id: str | None = None) -> Any:
        """Run a model's call, and return what to send back. A malformed call gets an error that says how to fix it.

        Args:
            tool_call: Anthropic's `tool_use` block, or OpenAI's `function_call` item or `tool_calls` entry.
                It may be a dict or the SDK's object.
            turn_id: Names the turn in the log, if the cell times out.

        Returns:
            The provider's tool result. For Chat Completions it is a list of messages, as pictures need
            a user message after the tool's.

        Raises:
            CellTimeoutError: The cell timed out, and the model may not try again.
            InputError: This is not a tool call.
        """
        call = providers.read_call(tool_call)

        async def work() -> Any:
            results = await self._results(call, turn_id)
            return results if call.provider == "openai-chat" else results[0]

        return self._deliver(work())

    def handle_all(self, tool_calls: Iterable[Any], *, turn_id: str | None = None) -> Any:
        """`handle` a turn's calls one after another, and return one list in the order that the provider wants."""
        calls = [providers.read_call(tool_call) for tool_call in tool_calls]

        async def work() -> list[dict[str, Any]]:
            results = [result for call in calls for result in await self._results(call, turn_id)]
            return sorted(results, key=lambda result: result.get("role") == "user")

        return self._deliver(work())

    def run(
        self,
        arguments: object,
        *,
        provider: Literal["anthropic", "openai", "openai-chat", "mcp"] = "anthropic",
        turn_id: str | None = None,
        on_output: OnOutput | None = None,
    ) -> Any:
        """Run a model's call for another framework, and return an `Answer`.

        Args:
            arguments: What the model sent, as a dict or as JSON.
            provider: Whose limits the answer must keep to. The default is safe with any model.
            turn_id: Names the turn in the log, if the cell times out.
            on_output: Is given each `Chunk` as the cell runs.

        Raises:
            CellTimeoutError: The cell timed out, and the model may not try again.
        """
        if provider not in LIMITS:
            raise InputError(f"{provider!r} is not a provider. Use {', '.join(map(repr, LIMITS))}.")
        return self._deliver(self._answer(arguments, provider, turn_id, on_output))

    def for_runner(self) -> Any:
        """Return this tool for the `tools` of Anthropic's `tool_runner`, blocking or async as its target is."""
        from kernelexec.agents.runner import AsyncRunnerTool, RunnerTool  # They need Anthropic's SDK.

        kind = RunnerTool if self._target.portal.is_blocking else AsyncRunnerTool
        return kind(self.definition, self.run)

    def _deliver(self, work: Coroutine[Any, Any, Any]) -> Any:
        return run_without_loop(work) if self._target.portal.is_blocking else work

    async def _results(self, call: providers.Call, turn_id: str | None) -> list[dict[str, Any]]:
        if call.name == prompts.TOOL_NAME:
            answer = await self._answer(call.arguments, call.provider, turn_id or call.id, None)
        else:
            answer = Answer.refusal(f"There is no tool {call.name!r} here. Call {prompts.TOOL_NAME}.")
        return providers.shaped(call, answer)

    async def _answer(self, sent: object, provider: str, turn_id: str | None, on_output: OnOutput | None) -> Answer:
        self._calls += 1
        if self._max_calls is not None and self._calls > self._max_calls:
            return Answer.refusal(
                f"The limit of {self._max_calls} calls to {prompts.TOOL_NAME} is spent, and this cell did not run. "
                "Do not call it again: answer with what you have."
            )
        try:
            arguments = read_arguments(sent, self.offer)
        except ValueError as error:
            return Answer.refusal(f"Nothing ran. {error} {usage(self.offer)}")

        try:
            result = await self._run_cell(arguments, on_output)
        except PackageError as error:
            if not (arguments.packages or arguments.r_packages):
                raise  # They are the operator's, and the model can do nothing about them.
            return Answer.refusal(f"Nothing ran. {error}")
        except (ClosedError, SnapshotError) as error:
            if not self._is_session:
                raise
            return Answer.refusal(f"The cell gave no result, and what earlier cells made cannot be reached. {error}")
        self.last_result = result
        if self._on_result:
            self._on_result(result)
        budget = self.offer.settings.budget(session=self._is_session)
        self._count_timeout(result, budget, turn_id)
        make_answer = functools.partial(answer_to, result, budget, LIMITS[provider], session=self._is_session)
        return await self._target.portal.call(off_loop(make_answer)) if result.images else make_answer()

    async def _run_cell(self, arguments: Arguments, on_output: OnOutput | None) -> Result:
        options: dict[str, Any] = self._options | {"language": arguments.language}
        wants_packages = arguments.packages or arguments.r_packages
        if wants_packages and isinstance(self._target, AsyncSession):
            await self._target.install(arguments.packages, r_packages=arguments.r_packages)
        elif wants_packages:
            options["packages"] = (*self.offer.settings.packages, *arguments.packages)
            options["r_packages"] = (*self.offer.settings.r_packages, *arguments.r_packages)
        return await self._target.run(arguments.code, on_output=on_output, **options)

    def _count_timeout(self, result: Result, budget: float, turn_id: str | None) -> None:
        if result.status != Status.TIMEOUT:
            self._timeouts_in_a_row = 0
            return
        self._timeouts_in_a_row += 1
        # The code is an attribute of the record, and so is in no log unless a handler asks for it.
        details = {"turn_id": turn_id, "cell": result.code}
        _log.warning("%s after %g s in turn %s", prompts.TIMEOUT_MARKER, budget, turn_id, extra=details)
        count = self._timeouts_in_a_row
        if self._max_retries is not None and count > self._max_retries:
            self._timeouts_in_a_row = 0
            output = result.output[-_OUTPUT_IN_ERROR:].rstrip()
            raise CellTimeoutError(f"{output}\n(Timeouts in a row: {count}; turn {turn_id}.)", result)
