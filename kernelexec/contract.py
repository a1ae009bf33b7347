"""What stands behind an interpreter: this machine, a server, or a Ray cluster. All of it runs on the core loop."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from .config import Settings
from .result import Chunk, Result
from .tools import Toolbox


@dataclass(frozen=True)
class Upload:
    """A file on its way to a workspace. Its methods block."""

    source: bytes | Path
    executable: bool = False

    def size(self) -> int:
        return self.source.stat().st_size if isinstance(self.source, Path) else len(self.source)

    def read(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else self.source

    def open(self) -> BinaryIO:
        return self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)


Uploads = Mapping[str, Upload]  # By their checked names.


class Listener(Protocol):
    @property
    def is_full(self) -> bool: ...

    def push(self, chunk: Chunk) -> None: ...

    def hurry(self) -> None:
        """Never be full again. What does not fit is cut, and the cut announced."""


@dataclass(frozen=True)
class Setup:
    """What a call or session asks for."""

    changes: Mapping[str, Any] = field(default_factory=dict)  # To the interpreter's settings.
    files: Uploads = field(default_factory=dict)
    toolbox: Toolbox | None = None


@dataclass(frozen=True)
class Offer:
    """What a call or session is really given, which is what a model must be told."""

    settings: Settings
    languages: tuple[str, ...]
    packages: tuple[str, ...]
    tools: tuple[str, ...]


class OpenSession(Protocol):
    async def run(self, code: str, changes: Mapping[str, Any], listener: Listener | None) -> Result:
        """`changes` may have `language` and `timeout`."""

    async def complete(self, code: str, cursor: int, language: str | None) -> dict[str, Any]: ...

    async def upload(self, files: Uploads) -> None: ...

    async def download(self, name: str) -> bytes: ...

    async def list_files(self) -> dict[str, int]: ...

    async def interrupt(self) -> None: ...

    async def reset(self) -> None: ...

    async def close(self) -> None: ...


class Backend(Protocol):
    def check(self, setup: Setup) -> None:
        """Refuse what can be refused without waiting. Unlike the rest, this is called from any thread."""

    async def offer(self, setup: Setup) -> Offer: ...

    async def warm(self, code: str, setup: Setup) -> None: ...

    async def call(self, code: str, setup: Setup, listener: Listener | None) -> Result: ...

    async def open(self, setup: Setup) -> OpenSession: ...

    async def close(self) -> None: ...


async def relay(chunks: Iterable[Chunk], listener: Listener) -> None:
    """Pass on output from another machine, no faster than the listener takes it."""
    for chunk in chunks:
        while listener.is_full:
            await asyncio.sleep(0.005)
        listener.push(chunk)
