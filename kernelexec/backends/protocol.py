"""What a backend must do. All of it runs on the core loop."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from kernelexec.backends.commands import CommandMethods
from kernelexec.common.reading import reading
from kernelexec.config import Settings
from kernelexec.execution.source import Source
from kernelexec.execution.toolbox import Toolbox
from kernelexec.result import Listener, Lost, Result

if TYPE_CHECKING:  # A call has no use for them, and they take a while to import.
    from kernelexec.snapshots.file import Writer
    from kernelexec.snapshots.manifest import Manifest


@dataclass(frozen=True)
class Upload:
    """A file on its way to a workspace. Its methods block."""

    source: bytes | Path
    executable: bool = False

    def plain(self) -> Upload:
        """With no subclass of the caller's."""
        return Upload(Path(self.source) if isinstance(self.source, Path) else bytes(self.source), self.executable)

    def size(self) -> int:
        if not isinstance(self.source, Path):
            return len(self.source)
        with reading(self.source):
            return self.source.stat().st_size

    def read(self) -> bytes:
        if not isinstance(self.source, Path):
            return self.source
        with reading(self.source):
            return self.source.read_bytes()

    def open(self) -> BinaryIO:
        if not isinstance(self.source, Path):
            return io.BytesIO(self.source)
        with reading(self.source):
            return self.source.open("rb")


Uploads = Mapping[str, Upload]  # By their checked names.


@dataclass(frozen=True)
class SandboxRequest:
    """What a call or session asks for."""

    changes: Mapping[str, Any] = field(default_factory=dict)  # To the interpreter's settings.
    files: Uploads = field(default_factory=dict)
    toolbox: Toolbox | None = None


@dataclass(frozen=True)
class Offer:
    """What a call or session is really given, which is what a model must be told.

    Attributes:
        settings: The settings in force.
        languages: The languages that the image has.
        packages: The packages that the image's spec names, and the extra ones.
        tools: The signature and docstring of each of the host's tools.
    """

    settings: Settings
    languages: tuple[str, ...]
    packages: tuple[str, ...]
    tools: tuple[str, ...]


class BackendSession(CommandMethods):
    """An open session. These methods carry streams or files, which each transport does in its own way."""

    lost: Sequence[Lost] = ()  # If it was restored, what did not come along.

    @property
    def is_alive(self) -> bool:
        """False once its sandbox is known to have gone."""
        raise NotImplementedError

    async def run(self, source: Source, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        """`changes` has only the settings of a single cell."""
        raise NotImplementedError

    async def upload(self, files: Uploads) -> None:
        raise NotImplementedError

    async def save(self, writer: Writer) -> Manifest:
        """Write a snapshot's parts, once any running cell has ended. Neither this nor `fork` may be cancelled."""
        raise NotImplementedError

    async def fork(self, count: int) -> Sequence[BackendSession]:
        """All of them, or none."""
        raise NotImplementedError

    async def close(self, *, is_saved: bool = False) -> None:
        """If it `is_saved`, it will go on elsewhere, so no exit handler is run."""
        raise NotImplementedError


class Backend(Protocol):
    def check(self, request: SandboxRequest) -> None:
        """Refuse what can be refused without waiting. Unlike the rest, this is called from any thread."""

    async def offer(self, request: SandboxRequest) -> Offer: ...

    async def warm(self, code: str, request: SandboxRequest) -> None: ...

    async def call(self, source: Source, request: SandboxRequest, listener: Listener | None) -> Result: ...

    async def image_record(self, image_id: str) -> dict[str, Any] | None:
        """The spec and lock of an image that a cell has run on."""

    async def trouble(self) -> str | None:
        """Why no cell could run now, for a check of health. It must not wait."""

    async def close(self) -> None: ...


class SessionBackend(Backend, Protocol):
    """One that opens sessions for this process to keep. A server keeps its own."""

    settings: Settings

    def add_parker(self, park_one: Callable[[], Awaitable[bool]]) -> None:
        """It is called when memory is short, and returns whether it has parked a session."""

    async def open(self, request: SandboxRequest) -> BackendSession: ...

    async def resume(self, request: SandboxRequest, snapshot: BinaryIO, manifest: Manifest) -> BackendSession:
        """`snapshot` has been checked. Only its parts are read."""
