"""Calls of another process's methods, as numbered messages. Whatever carries those may send many at once."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from kernelexec.common.telemetry import error_name
from kernelexec.errors import KernelExecError

Send = Callable[[Any], None]


class LinkError(KernelExecError):
    """The other process has gone, or cannot be reached."""


class Asker:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self.has_ended = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._answers)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Cancelling this cancels it in the other process too."""
        if self.has_ended:
            raise LinkError("it had ended")
        number = next(self._numbers)
        self._send(("ask", number, method, arguments))
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        except asyncio.CancelledError:
            self._answers.pop(number, None)
            self._send(("cancel", number))
            raise

    def hear(self, number: int, value: Any) -> None:
        answer = self._answers.pop(number, None)
        if answer and not answer.done():
            answer.set_result(value)

    def end(self, reason: str, cause: Exception | None = None) -> None:
        self.has_ended = True
        answers, self._answers = self._answers, {}
        for answer in answers.values():
            if not answer.done():
                error = LinkError(reason)
                error.__cause__ = cause
                answer.set_exception(error)


class Answerer:
    def __init__(self, target: object, send: Send, failure: Callable[[str], KernelExecError]) -> None:
        """`failure` makes the answer for a method that has raised, from the error's name."""
        self._target = target
        self._send = send
        self._failure = failure
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        """How many answers are still to come."""
        return len(self._tasks)

    def start(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._tasks[number] = asyncio.create_task(self._answer(number, getattr(self._target, method), arguments))

    def cancel(self, number: int) -> bool:
        """Return whether it was under way."""
        task = self._tasks.get(number)
        if task:
            task.add_done_callback(lambda _: self._tasks.pop(number, None))
            task.cancel()
        return task is not None

    def cancel_all(self) -> None:
        for number in self._tasks:
            self.cancel(number)

    async def _answer(self, number: int, method: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> None:
        try:
            value = await method(*arguments)
        except Exception as error:  # The other process is waiting for an answer.
            value = self._failure(error_name(error))
        del self._tasks[number]
        self._send(("answer", number, value))
