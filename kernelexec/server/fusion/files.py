"""The files that a request brings, and those that it wants back. A path may be absolute."""

from __future__ import annotations

import contextlib
import posixpath

import pybase64

from kernelexec.api.session import AsyncSession
from kernelexec.common.reading import from_base64
from kernelexec.common.sizes import size_text
from kernelexec.errors import InputError
from kernelexec.server import sandbox_files
from kernelexec.server.fusion.models import WithFiles
from kernelexec.server.sandbox_files import FileError, FileRequest

_WORKSPACE = "/work/"


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(_WORKSPACE, path))


def need_session(body: WithFiles) -> bool:
    """A call takes files only for its workspace, and is gone with its result."""
    given = (name for name, text in body.files.items() if text is not None)
    return bool(body.fetch_files) or not all(_absolute(name).startswith(_WORKSPACE) for name in given)


class Files:
    def __init__(self, body: WithFiles) -> None:
        self.in_workspace: dict[str, bytes] = {}
        self._elsewhere: dict[str, bytes] = {}
        self._wanted = body.fetch_files
        for name, text in body.files.items():
            if text is not None:
                path = _absolute(name)
                files = self.in_workspace if path.startswith(_WORKSPACE) else self._elsewhere
                files[path] = from_base64(text, f"The content of the file {name!r:.200}")

    async def put_elsewhere(self, session: AsyncSession) -> None:
        if self._elsewhere:
            contents = {path: sandbox_files.pieces_of(data) for path, data in self._elsewhere.items()}
            await sandbox_files.write(session, contents)

    async def fetch(self, session: AsyncSession, most_bytes: int) -> dict[str, str]:
        """In base64. One that is missing is left out."""
        fetched = {}
        room = most_bytes
        for name in dict.fromkeys(self._wanted):
            with contextlib.suppress(FileError):
                data = await _read(session, _absolute(name), room)
                room -= len(data)
                if room < 0:
                    raise InputError(
                        f"The files of fetch_files are over {size_text(most_bytes)} (max_attachment_bytes)."
                    )
                fetched[name] = pybase64.b64encode_as_string(data)
        return fetched


async def _read(session: AsyncSession, path: str, room: int) -> bytearray:
    """It stops soon after `room` bytes."""
    data = bytearray()
    async with contextlib.aclosing(FileRequest(session, path)) as request:
        await request.start({"do": "read", "path": path})
        await request.value()
        async for piece in request.content():
            data += piece
            if len(data) > room:
                break
    return data
