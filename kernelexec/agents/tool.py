"""`CodeTool`: one function for the model, over an interpreter or a session."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Literal

from ..blocking import Interpreter, Session, finish
from ..config import language_of
from ..delivery import OnOutput
from ..errors import CellTimeoutError, InputError
from ..inputs import check_code, check_files
from ..interpreter import AsyncInterpreter
from ..result import Result, Status
from ..session import AsyncSession
from ..threads import off_loop
from . import providers, wording
from .answers import LIMITS, Answer, answer

_log = logging.getLogger("kernelexec.agents")


class CodeTool:
    """Over an async interpreter or session, `handle`, `handle_all` and `run` are awaited.

    `on_timeout="retry"` lets the model try again `max_retries` times in a row, and then raises
    CellTimeoutError; `"raise"` raises it at once. `on_result` is given each cell's `Result`.
    `options` go to each `run` of an interpreter.
    """

    def __init__(
        self,
        target: Interpreter | Session | AsyncInterpreter | AsyncSession,
        *,
        on_timeout: Literal["retry", "raise"] = "retry",
        max_retries: int | None = 2,
        max_calls: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        **options: Any,
    ) -> None:
        self._core = target.core if isinstance(target, Interpreter | Session) else target
        if not isinstance(self._core, AsyncInterpreter | AsyncSession):
            raise InputError(f"CodeTool takes an interpreter or a session, not {type(target).__name__}.")
        if on_timeout not in ("retry", "raise"):
            raise InputError(f"on_timeout must be 'retry' or 'raise', not {on_timeout!r}.")
        self._in_session = isinstance(self._core, AsyncSession)
        if self._in_session and options:
            raise InputError(
                f"Give {min(options)} to box.session(), as a session's settings are fixed when it is made."
            )
        if "files" in options:
            options["files"] = check_files(options["files"])
        self._options, self._max_calls = options, max_calls
        self._on_result = on_result
        self._max_retries = 0 if on_timeout == "raise" else max_retries
        asked = {name: value for name, value in options.items() if name not in ("files", "on_tool_call")}
        self.offer = self._core.offer_now(**asked)
        self.last_result: Result | None = None  # With the attachments, for the application's own use.
        self.reset()

    def reset(self) -> None:
        """Begin a new run: the counts of calls and timeouts start again."""
        self._calls = self._timeouts = 0

    @property
    def description(self) -> str:
        files = (
            list(self._core.uploaded)
            if isinstance(self._core, AsyncSession)
            else list(self._options.get("files", ()))
        )
        cap = "" if self._max_calls is None else f"\nIt can be called at most {self._max_calls} times."
        return wording.describe(self.offer, files, session=self._in_session) + cap

    def definition(self, provider: providers.Provider = "anthropic") -> dict[str, Any]:
        return providers.definition(provider, self.description, self.offer)

    def instructions(self) -> str:
        """Text for a system prompt."""
        return wording.instructions(self.offer, session=self._in_session)

    def handle(self, tool_call: Any, *, turn_id: str | None = None) -> Any:
        """The provider's result for its call: one dict, or for Chat Completions a list of messages."""
        call = providers.read_call(tool_call)

        async def work() -> Any:
            results = await self._results(call, turn_id)
            return results if call.provider == "openai-chat" else results[0]

        return self._deliver(work())

    def handle_all(self, tool_calls: Iterable[Any], *, turn_id: str | None = None) -> Any:
        """The results of a turn's calls, run one after another, in the order that the provider wants."""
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
        """For other frameworks: the `Answer` to a model's arguments, within the limits of `provider`."""
        if provider not in LIMITS:
            raise InputError(f"{provider!r} is not a provider. Use {', '.join(map(repr, LIMITS))}.")
        return self._deliver(self._answer(arguments, provider, turn_id, on_output))

    def for_runner(self) -> Any:
        """This tool, for the `tools` of Anthropic's `tool_runner`."""
        from .runner import AsyncRunnerTool, RunnerTool

        return (RunnerTool if self._core.caller.blocking else AsyncRunnerTool)(self)

    def _deliver(self, work: Coroutine[Any, Any, Any]) -> Any:
        return finish(work) if self._core.caller.blocking else work

    async def _results(self, call: providers.Call, turn_id: str | None) -> list[dict[str, Any]]:
        if call.name != wording.TOOL_NAME:
            return providers.shaped(
                call, Answer([f"There is no tool {call.name!r} here. Call {wording.TOOL_NAME}."], True)
            )
        return providers.shaped(
            call, await self._answer(call.arguments, call.provider, turn_id or call.id, None)
        )

    async def _answer(
        self, arguments: object, provider: str, turn_id: str | None, on_output: OnOutput | None
    ) -> Answer:
        self._calls += 1
        if self._max_calls is not None and self._calls > self._max_calls:
            spent = f"The limit of {self._max_calls} calls to {wording.TOOL_NAME} is spent, and this cell did not run."
            return Answer([f"{spent} Do not call it again: answer with what you have."], True)
        try:
            code, language = self._read(arguments)
        except ValueError as error:
            usage = f'Send {{"code": "..."}}, with an optional "language": {", ".join(self.offer.languages)}.'
            return Answer([f"Nothing ran. {error} {usage}"], True)
        options: dict[str, Any] = self._options | {"language": language}
        result = self.last_result = await self._core.run(code, **options, on_output=on_output)
        if self._on_result:
            self._on_result(result)
        budget = self.offer.settings.budget(session=self._in_session)
        self._timeouts = self._timeouts + 1 if result.status == Status.TIMEOUT else 0
        if self._timeouts:
            _log.warning(
                "detection_timeout after %g s in turn %s: %r",
                budget,
                turn_id,
                code,
                extra={"turn_id": turn_id, "cell": code},
            )
            if self._max_retries is not None and self._timeouts > self._max_retries:
                count, self._timeouts = self._timeouts, 0
                raise CellTimeoutError(
                    f"{result.output[-2000:].rstrip()}\n(Timeouts in a row: {count}; turn {turn_id}.)", result
                )
        make_answer = functools.partial(answer, result, budget, LIMITS[provider], session=self._in_session)
        return await self._core.caller.do(off_loop(make_answer)) if result.images else make_answer()

    def _read(self, arguments: object) -> tuple[str, str]:
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments, strict=False)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"The arguments are not valid JSON ({error}).") from None
        if not isinstance(arguments, Mapping) or not isinstance(arguments.get("code"), str):
            raise ValueError('The arguments have no "code" string.')
        if extra := sorted(map(str, arguments.keys() - {"code", "language"})):
            raise ValueError(f"There is no argument {extra[0][:100]!r}, and the settings cannot be changed.")
        language = language_of(arguments.get("language") or self.offer.settings.language)
        if language not in self.offer.languages:
            raise ValueError(f"The language {language!r:.100} is not offered.")
        return check_code(arguments["code"]), language
