"""Commands: processes that run in a session's sandbox beside its cells. The server's other protocols need them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelexec.backends.session_methods import SessionMethods


@dataclass(frozen=True)
class Order:
    """What a command is to run: the program in `words`, or else a request of guest/file_requests.py."""

    words: Sequence[str] = ()
    folder: str = "/work"
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    has_stdin: bool = False
    file_request: Mapping[str, Any] | None = None


class Started(NamedTuple):
    number: int  # What the other methods know the command by.
    pid: int  # As the sandbox sees it, and by the sandbox's word.


class CommandOutput(NamedTuple):
    stdout: bytes = b""
    stderr: bytes = b""
    exit_code: int | None = None  # Negative for a signal. With this, the command has ended and is forgotten.


class CommandMethods(SessionMethods):
    """None of these waits for a running cell."""

    async def start_command(self, order: Order) -> Started:
        """Raises InputError if the program or its folder is not there."""
        return Started(*await self._forward("start_command", order=order))

    async def read_command(self, number: int) -> CommandOutput:
        """What it has written since. That may be nothing, after a second. It runs no faster than it is read."""
        return CommandOutput(*await self._forward("read_command", number=number))

    async def write_to_command(self, number: int, data: bytes, *, is_last: bool) -> None:
        """Raises InputError if its standard input is closed."""
        await self._forward("write_to_command", number=number, data=data, is_last=is_last)

    async def signal_command(self, number: int, *, may_tidy_up: bool) -> None:
        """Send SIGTERM, or else SIGKILL, to its process group."""
        await self._forward("signal_command", number=number, may_tidy_up=may_tidy_up)

    async def drop_command(self, number: int) -> None:
        """Kill it, for a caller that will not read it to its end."""
        await self._forward("drop_command", number=number)

    async def end_context(self, language: str, context: str) -> None:
        """Kill one kernel. A later cell gets a new one."""
        await self._forward("end_context", language=language, context=context)
