"""What a runtime must be able to do. Everything above it is the same on all of them."""

from __future__ import annotations

import io
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

from kernelexec.guest.file_tree import Stamp as Stamp

if TYPE_CHECKING:  # bubblewrap/head_start.py cannot wait for these.
    import asyncio

    from kernelexec.config import Settings

KILLED = -9  # The exit code of a process that was killed, or whose end is not known.


class Limits(NamedTuple):
    memory: int
    disk: int
    cpus: int
    processes: int
    open_files: int
    max_files: int

    @classmethod
    def of(cls, settings: Settings) -> Limits:
        limits = cls(*(int(getattr(settings, name)) for name in cls._fields))
        return limits._replace(disk=settings.room_for_files)


class Template(NamedTuple):
    language: str
    libraries: tuple[str, ...] = ()  # What it preloads.
    is_warmed_up: bool = True  # It has done what is slow only the first time, such as showing a value.


class KernelProcess(Protocol):
    """A kernel's process, as the host signals it and learns of its end."""

    def watch(self, on_exit: Callable[[int], None], on_malformed_data: Callable[[], None]) -> None:
        """The exit code is negative for a signal."""

    def interrupt(self) -> None: ...

    def ask_position(self) -> asyncio.Future[str]:
        """The running stack, innermost frame first, as lines of `File "path", line N`."""

    def warn_of_kill(self) -> None:
        """A kernel that is asked for its position a second time writes out what it can."""

    def unsent_output(self) -> tuple[int, bytes]:
        """What lies in the buffer that it shares with the host, after its place among all that has passed there."""

    def close(self) -> None:
        """Kill it, if it has not ended."""


@dataclass
class KernelEnds:
    """The host's ends of a kernel's connections. None of them blocks."""

    process: KernelProcess
    shell: socket.socket
    iopub: socket.socket
    stdout: socket.socket | io.FileIO
    stderr: socket.socket | io.FileIO

    def close(self) -> None:
        for end in (self.process, self.shell, self.iopub, self.stdout, self.stderr):
            end.close()


class Files(Protocol):
    """A sandbox's regular files, by paths that start with `work/`, `tmp/`, `home/user/` or `run/`. These block."""

    def are_few(self) -> bool:
        """Whether scanning and reading them all is sure to be quick. This call does not block."""

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp: ...

    def scan(self, folder: str, *, hidden: bool, since_ns: int = 0) -> dict[str, Stamp]:
        """The files below `folder` that have changed since a moment, by their paths relative to it.

        Names with a leading dot need `hidden`.
        """

    def size(self, path: str) -> int: ...

    def read(self, path: str, size: int) -> bytes:
        """At most the first `size` bytes."""


class Sandbox(Protocol):
    id: str  # For the log.
    cgroup: Path | None  # That of its memory, if it has one of its own and that is known.

    @property
    def files(self) -> Files: ...

    @property
    def is_alive(self) -> bool: ...

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds: ...

    async def listen(self, port: int) -> None:
        """Listen on the sandbox's loopback."""

    async def accept(self, port: int) -> socket.socket: ...

    async def break_off(self, connection: socket.socket) -> None:
        """Have its client see a reset as it is closed, so that what it got does not look whole."""

    def claim(self) -> None:
        """From now on, users' code may run here."""

    def memory_used(self) -> int:
        """In bytes, files included. This blocks."""

    def cpu_waits(self) -> dict[str, float]:
        """The seconds that each living thread has spent waiting for a CPU, as far as that is known. This blocks."""

    async def limits_hit(self) -> Counter[str]:
        """How often each limit, by the name of its setting, has been met so far."""

    async def kill_processes(self) -> None:
        """Kill everything but pid 1, and return once it has gone. The files stay."""

    async def shut_down(self) -> None:
        """Kill the processes for good, as soon as can be. The files stay until `close`."""

    async def close(self) -> None:
        """Return once nothing of the sandbox is left."""


class Runtime(Protocol):
    forks: bool  # Whether kernels come from templates, so that what is preloaded is loaded only once.

    @property
    def is_alive(self) -> bool: ...

    @property
    def enforcement(self) -> str:
        """How the limits are enforced, in words."""

    def is_warm(self, template: Template) -> bool:
        """Whether it is running, and can be forked at once."""

    async def create(self, limits: Limits, packages: Mapping[str, Path]) -> Sandbox:
        """`packages` are folders below the image's own for packages, by where they are shown, outermost first."""

    async def stop(self) -> None:
        """End every sandbox, and fail those that are being made."""

    async def close(self) -> None: ...
