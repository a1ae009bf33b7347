"""The routes and RPCs of `files`."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import posixpath
import stat
import zlib
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any, BinaryIO

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kernelexec.common.sizes import MIB
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.errors import InputError, KernelExecError, SandboxError
from kernelexec.server import sandbox_files
from kernelexec.server.bodies import json_response
from kernelexec.server.e2b.models import HOME
from kernelexec.server.e2b.sandbox import sandbox_of, timestamp
from kernelexec.server.sandbox_files import FileRequest
from kernelexec.server.streaming import BreakOffError, StreamedResponse
from kernelexec.server.wire_protocol import parsed

_MOST_FILES = 10_000
_LATEST_MOMENT = 2**37
_closing = BackgroundTasks()


class _AboutPath(BaseModel):
    path: str = ""
    depth: int = Field(default=1, ge=0)


class _Move(BaseModel):
    source: str
    destination: str


class _Entry(BaseModel):
    """As guest/file_requests.py gives it, which is a cell's word."""

    path: str
    size: int
    mode: int = Field(ge=0, lt=2**16)
    modified: float
    is_users: bool
    target: str | None

    def described(self) -> dict[str, Any]:
        owner = "user" if self.is_users else "root"
        is_broken_link = stat.S_ISLNK(self.mode)
        kind = "DIRECTORY" if stat.S_ISDIR(self.mode) else "SYMLINK" if is_broken_link else "FILE"
        return {
            "name": posixpath.basename(self.path),
            "type": f"FILE_TYPE_{kind}",
            "path": self.path,
            "size": self.size,
            "mode": stat.S_IMODE(self.mode),
            "permissions": stat.filemode(self.mode),
            "owner": owner,
            "group": owner,
            "modifiedTime": timestamp(min(max(0, self.modified), _LATEST_MOMENT)),
            **({} if self.target is None else {"symlinkTarget": self.target, "isSymlink": True}),
        }


_ENTRIES = TypeAdapter(list[_Entry])


def _described(entries: Any) -> list[dict[str, Any]]:
    try:
        return [entry.described() for entry in _ENTRIES.validate_python(entries)]
    except ValidationError:
        raise SandboxError("The sandbox gave no proper answer about the file.") from None


def absolute(path: str) -> str:
    in_home = path[2:] if path == "~" or path.startswith("~/") else path
    joined = posixpath.join(HOME, in_home)
    return joined if ".." in joined.split("/") else posixpath.normpath(joined)  # Before "..", there may be a link.


def _path_in_query(request: Request) -> str:
    if not request.query_params.get("path"):
        raise InputError("Bad request: the query has no path.")
    return absolute(request.query_params["path"])


async def _download(request: Request) -> Response:
    path = _path_in_query(request)
    async with contextlib.AsyncExitStack() as unless_streamed:
        reading = FileRequest(sandbox_of(request).session, path)
        unless_streamed.push_async_callback(reading.aclose)
        await reading.start({"do": "read", "path": path})
        await reading.value()
        unless_streamed.pop_all()
    return StreamedResponse(_content(reading), "application/octet-stream", lambda: _closing.start(reading.aclose()))


async def _content(reading: FileRequest) -> AsyncGenerator[bytes, None]:
    try:
        async for piece in reading.content():
            yield piece
    except KernelExecError:
        raise BreakOffError from None


def _pieces_of(file: BinaryIO | gzip.GzipFile) -> Iterator[bytes]:
    """A piece at a time, so that only the sandbox's disk has to hold what a small archive comes to."""
    try:
        yield from iter(functools.partial(file.read, MIB), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("Bad request: the body is not whole gzip.") from None


async def _upload(request: Request) -> Response:
    encoding = request.headers.get("content-encoding", "identity").lower()
    is_multipart = request.headers.get("content-type", "").lower().startswith("multipart/")
    if encoding not in (("identity",) if is_multipart else ("identity", "gzip")):
        raise InputError("Bad request: only a raw body can have a Content-Encoding, and that must be gzip.")
    if not is_multipart:
        body = io.BytesIO(await request.body())
        content = _pieces_of(gzip.GzipFile(fileobj=body) if encoding == "gzip" else body)
        return await _write(request, {_path_in_query(request): content})
    async with request.form(max_files=_MOST_FILES) as form:
        parts = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
        if not parts or (len(parts) > 1 and "path" in request.query_params):
            raise InputError("Bad request: send one file to the path, or several by their names, as parts named file.")
        paths = [absolute(request.query_params.get("path") or part.filename or "") for part in parts]
        return await _write(request, {path: _pieces_of(part.file) for path, part in zip(paths, parts, strict=True)})


async def _write(request: Request, contents: dict[str, Iterable[bytes]]) -> Response:
    await sandbox_files.write(sandbox_of(request).session, contents)
    return json_response([{"name": posixpath.basename(path), "type": "file", "path": path} for path in contents])


async def _ask(request: Request, action: str, path: str, **arguments: Any) -> Any:
    return await sandbox_files.ask(sandbox_of(request).session, action, absolute(path), **arguments)


def _entry_response(entry: Any) -> Response:
    return json_response({"entry": _described([entry])[0]})


async def _stat(request: Request) -> Response:
    return _entry_response(await _ask(request, "stat", parsed(_AboutPath, await request.body()).path))


async def _make_folder(request: Request) -> Response:
    return _entry_response(await _ask(request, "make_folder", parsed(_AboutPath, await request.body()).path))


async def _move(request: Request) -> Response:
    body = parsed(_Move, await request.body())
    return _entry_response(await _ask(request, "move", body.source, destination=absolute(body.destination)))


async def _list(request: Request) -> Response:
    body = parsed(_AboutPath, await request.body())
    return json_response({"entries": _described(await _ask(request, "list", body.path, depth=body.depth))})


async def _remove(request: Request) -> Response:
    path = parsed(_AboutPath, await request.body()).path
    if not path:  # Which would be the whole home folder.
        raise InputError("Bad request: it names no path.")
    await _ask(request, "remove", path)
    return json_response({})


_RPCS = {"Stat": _stat, "MakeDir": _make_folder, "Move": _move, "ListDir": _list, "Remove": _remove}
ROUTES = [
    Route("/files", _download),
    Route("/files", _upload, methods=["POST"]),
    *(Route(f"/filesystem.Filesystem/{name}", answer, methods=["POST"]) for name, answer in _RPCS.items()),
]
