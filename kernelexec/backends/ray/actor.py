"""A node as an actor of Ray. It cannot call its caller, so answers wait for one of the caller's exchanges."""

from __future__ import annotations

import asyncio
import pickle
from collections import deque
from typing import Any

from ray import cloudpickle

from kernelexec.backends.local.backend import LocalBackend
from kernelexec.backends.local.capacity import share_of
from kernelexec.backends.nodes.asking import Answerer, LinkError
from kernelexec.backends.nodes.node import Node
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import error_name
from kernelexec.config import load_settings
from kernelexec.errors import RemoteError

Packed = bytes | pickle.PickleBuffer
Questions = list[tuple[int, Packed | None]]  # By their numbers. None withdraws one.
Answers = list[tuple[int, Packed]]
_LONGEST_OVERTAKING_SECONDS = 600


def packed(value: Any) -> Packed:
    """Ray pickles it once more. It would copy large bytes then, but not a buffer."""
    data: bytes = cloudpickle.dumps(value)
    return pickle.PickleBuffer(data) if len(data) > MIB else data


def _failure(name: str) -> RemoteError:
    return RemoteError(f"A Ray node failed ({name}). The cell may have run, and was not sent again.")


class Mailbox:
    """The actor's side of one conversation."""

    def __init__(self, target: object) -> None:
        self._answerer = Answerer(target, self._post, _failure)
        self._answers: Answers = []
        self._waiting: deque[asyncio.Future[None]] = deque()  # Exchanges, the oldest first.
        self._withdrawn: set[int] = set()  # Ray may let a small exchange overtake a large one.

    async def exchange(self, questions: Questions) -> Answers:
        while questions:
            self._take(*questions.pop(0))
        if not self._answers:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append(turn)
            self._release(keep=len(self._answerer))
            await turn
        answers, self._answers = self._answers, []
        return answers

    def _take(self, number: int, question: Packed | None) -> None:
        if question is None:
            self._withdraw(number)
        elif number not in self._withdrawn:
            try:
                self._answerer.start(number, *pickle.loads(question))
            except Exception as error:  # It may name a class of the caller's that this machine lacks.
                self._post(("answer", number, _failure(error_name(error))))

    def _withdraw(self, number: int) -> None:
        if not self._answerer.cancel(number):
            self._withdrawn.add(number)
            asyncio.get_running_loop().call_later(_LONGEST_OVERTAKING_SECONDS, self._withdrawn.discard, number)

    def _post(self, message: Any) -> None:
        _, number, value = message
        try:
            answer = packed(value)
        except Exception as error:  # The caller is waiting for one.
            answer = packed(_failure(error_name(error)))
        self._answers.append((number, answer))
        if len(self._answers) == 1:  # Otherwise an exchange has been woken, or none is waiting.
            self._release(keep=len(self._waiting) - 1)

    def _release(self, keep: int) -> None:
        while len(self._waiting) > max(0, keep):
            self._waiting.popleft().set_result(None)

    def close(self) -> None:
        self._answerer.cancel_all()
        self._release(keep=0)


class NodeActor:
    def __init__(self, settings: dict[str, Any], actors: int, cpus: int) -> None:
        """It is one of so many `actors` on a machine with so many `cpus`."""
        share = share_of(load_settings(**settings), actors)
        self._node = Node(LocalBackend(share, cpus=max(1, cpus // actors)))
        self._mailboxes: dict[str, Mailbox] = {}

    async def open(self, conversation: str) -> None:
        """The caller has given up on any earlier one."""
        for mailbox in self._mailboxes.values():
            mailbox.close()
        self._mailboxes = {conversation: Mailbox(self._node)}

    async def exchange(self, conversation: str, questions: Questions) -> Answers:
        if conversation not in self._mailboxes:
            raise LinkError("a later conversation has begun")
        return await self._mailboxes[conversation].exchange(questions)
