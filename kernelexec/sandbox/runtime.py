"""What a runtime must be able to do. Everything above it is the same on all of them."""

from __future__ import annotations

import io
import os
import socket
import stat
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from ..config import Settings


class Limits(NamedTuple):
    memory: int
    disk: int
    cpus: int
    processes: int
    open_files: int
    max_files: int

    @classmethod
    def of(cls, settings: Settings) -> Limits:
        return cls(*(int(getattr(settings, name)) for name in cls._fields))


class Template(NamedTuple):
    language: str
    # What it preloads. "-" is no library, but still warms the kernel up. With none, it starts soonest.
    libraries: tuple[str, ...]


class Stamp(NamedTuple):
    """Tells that a file has changed, without reading it."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int
    is_executable: bool = False

    @classmethod
    def of(cls, info: os.stat_result) -> Stamp:
        is_executable = bool(info.st_mode & stat.S_IXUSR)
        return cls(info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns, is_executable)


@dataclass
class KernelEnds:
    """The host's ends of a kernel's five connections. None of them blocks."""

    control: socket.socket
    shell: socket.socket
    iopub: socket.socket
    stdout: socket.socket | io.FileIO
    stderr: socket.socket | io.FileIO


class Files(Protocol):
    """A sandbox's regular files, by paths that start with `work/`, `tmp/` or `home/user/`. These calls block."""

    def are_few(self) -> bool:
        """Whether scanning and reading them all is sure to be quick. This call does not block."""

    def put(self, path: str, source: BinaryIO, mode: int) -> Stamp: ...

    def scan(self, folder: str, *, hidden: bool) -> dict[str, Stamp]:
        """The files below `folder`, by their paths relative to it. Names with a leading dot need `hidden`."""

    def size(self, path: str) -> int: ...

    def read(self, path: str, size: int) -> bytes:
        """At most the first `size` bytes."""


class Sandbox(Protocol):
    @property
    def files(self) -> Files: ...

    @property
    def alive(self) -> bool: ...

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds: ...

    async def listen(self, port: int) -> None:
        """Listen on the sandbox's loopback."""

    async def accept(self, port: int) -> socket.socket: ...

    def claim(self) -> None:
        """From now on, users' code may run here."""

    async def limits_hit(self) -> Counter[str]:
        """How often each limit, by the name of its setting, has been met so far."""

    async def stop_processes(self) -> None:
        """Kill everything but pid 1. The files stay."""

    async def finish(self) -> None:
        """Kill the processes for good, as soon as can be. The files stay until `close`."""

    async def close(self) -> None:
        """Return once nothing of the sandbox is left."""


class Runtime(Protocol):
    forks: bool  # Whether kernels come from templates, so that preloading pays.

    @property
    def alive(self) -> bool: ...

    @property
    def enforcement(self) -> str:
        """How the limits are enforced, in words."""

    def is_warm(self, template: Template) -> bool: ...

    async def create(self, limits: Limits, packages: Path | None) -> Sandbox: ...

    async def stop(self) -> None:
        """End every sandbox, and fail those that are being made."""

    async def close(self) -> None: ...
