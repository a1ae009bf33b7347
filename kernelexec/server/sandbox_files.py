"""Any file of a session's sandbox, by its absolute path, even while a cell runs. See guest/file_requests.py."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from pydantic_core import from_json

from kernelexec.api.session import AsyncSession, use_recorded
from kernelexec.backends.commands import CommandOutput, Order
from kernelexec.common.sizes import MIB
from kernelexec.common.tasks import seen_out
from kernelexec.errors import InputError, KernelExecError, SandboxError
from kernelexec.server.bodies import holds_too_many_values

_LONGEST_HEAD = 64 * MIB
_PIECE_SIZE = MIB
_TIDYING_SECONDS = 5


class FileError(InputError):
    def __init__(self, number: int, path: str) -> None:
        super().__init__(number, path)  # As they were given, so that it can be pickled for a front.
        self.errno = number

    def __str__(self) -> str:
        return f"{self.args[1]!r:.1000}: {_REASONS.get(self.errno) or os.strerror(self.errno)}"


_REASONS = {
    errno.EROFS: "it is read-only. A sandbox can write to /home/user, /work and /tmp",
    errno.E2BIG: "it holds too many files to list. Ask for less depth",
    errno.EINVAL: "it is not a regular file, or cannot be moved there",
    errno.ENOSPC: "the sandbox's disk is full",
}


async def forward(session: AsyncSession, method: str, **arguments: Any) -> Any:
    """Call one of `CommandMethods`."""
    return await use_recorded(session, lambda recorded: recorded.forward(method, **arguments))


async def drop_command(session: AsyncSession, number: int) -> None:
    with contextlib.suppress(KernelExecError):  # It has gone with its sandbox.
        await forward(session, "drop_command", number=number)


class FileRequest:
    """One request, from its start to the end of its answer. It must be closed."""

    def __init__(self, session: AsyncSession, path: str) -> None:
        self._session = session
        self._path = path  # For errors.
        self._number: int | None = None
        self._unread = bytearray()
        self._is_sending = False

    async def start(self, request: Mapping[str, Any]) -> None:
        if "\0" in self._path + request.get("destination", ""):
            raise InputError("A path cannot hold a NUL character.")
        starting = forward(self._session, "start_command", order=Order(has_stdin=True, file_request=request))
        started = await seen_out(starting, undo=lambda late: drop_command(self._session, late.number))
        self._number = started.number

    async def send(self, pieces: Iterable[bytes]) -> None:
        """One file's content."""
        self._is_sending = True
        batch = bytearray()
        for piece in filter(None, pieces):
            batch += b"%d\n%b" % (len(piece), piece)
            if len(batch) >= _PIECE_SIZE:
                await self._write(batch)
                batch.clear()
        await self._write(batch + b"0\n")

    async def _write(self, data: bytearray) -> None:
        try:
            await forward(self._session, "write_to_command", number=self._number, data=bytes(data), is_last=False)
        except InputError:  # It has stopped reading, and its answer says why.
            await self.value()
            raise

    async def value(self) -> Any:
        while b"\n" not in self._unread and self._number is not None and len(self._unread) < _LONGEST_HEAD:
            await self._read()
        self._is_sending = False
        head, _, self._unread = self._unread.partition(b"\n")
        if await holds_too_many_values(bytes(head)):
            raise FileError(errno.E2BIG, self._path)
        answer = None
        with contextlib.suppress(ValueError):  # It is the sandbox's word.
            answer = from_json(head)
        match answer:
            case {"value": value}:
                return value
            case {"errno": int(number)} if number in errno.errorcode:
                raise FileError(number, self._path)
        raise SandboxError("The sandbox gave no proper answer about the file.")

    async def content(self) -> AsyncGenerator[bytes, None]:
        """What follows the value."""
        while self._unread or self._number is not None:
            if self._unread:
                yield bytes(self._unread)
                self._unread.clear()
            else:
                await self._read()

    async def _read(self) -> None:
        output: CommandOutput = await forward(self._session, "read_command", number=self._number)
        self._unread += output.stdout
        if output.exit_code is not None:
            self._number = None
        if output.exit_code:
            raise SandboxError("The sandbox did not finish with the file. It may be at a limit, or have been reset.")

    async def aclose(self) -> None:
        if self._number is not None:
            await seen_out(self._end(self._number))

    async def _end(self, number: int) -> None:
        if self._is_sending:  # It is let remove a file that is half written.
            with contextlib.suppress(KernelExecError, TimeoutError):
                async with asyncio.timeout(_TIDYING_SECONDS):
                    await forward(self._session, "write_to_command", number=number, data=b"", is_last=True)
                    await self.value()
        self._number = None
        await drop_command(self._session, number)


def pieces_of(data: bytes) -> Iterable[bytes]:
    return (data[start : start + _PIECE_SIZE] for start in range(0, len(data), _PIECE_SIZE))


async def ask(session: AsyncSession, action: str, path: str, **arguments: Any) -> Any:
    async with contextlib.aclosing(FileRequest(session, path)) as request:
        await request.start({"do": action, "path": path, **arguments})
        return await request.value()


async def write(session: AsyncSession, contents: Mapping[str, Iterable[bytes]]) -> None:
    """Each file appears whole, with any folders that it needs."""
    async with contextlib.aclosing(FileRequest(session, ", ".join(contents))) as request:
        await request.start({"do": "write", "paths": list(contents)})
        for pieces in contents.values():
            await request.send(pieces)
        await request.value()
