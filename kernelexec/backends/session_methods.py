"""A session's methods, declared once for the public interface, HTTP and Ray.

Each checks its arguments and calls `_forward`, which carries the call one step nearer to the sandbox.
`LocalSession` is the last step, and overrides them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kernelexec.common.names import check_name
from kernelexec.common.text import check_code
from kernelexec.errors import InputError

_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """A method's place below /v1/sessions/{id}/. Its arguments are the JSON body, and its value the answer."""

    verb: str
    path: str
    key: str | None = None  # The answer is an object with the value under this key.


ROUTES: dict[str, Route] = {}  # By the method's name. The server and its client are both made from these.


def _route(verb: str, path: str, key: str | None = None) -> Callable[[_Method], _Method]:
    def register(method: _Method) -> _Method:
        ROUTES[method.__name__] = Route(verb, path, key)
        return method

    return register


def _place(code: str, cursor: int | None) -> dict[str, Any]:
    code = check_code(code)
    cursor = len(code) if cursor is None else cursor
    if not 0 <= cursor <= len(code):
        raise InputError(f"The cursor must be from 0 to {len(code)}, counted in characters.")
    return {"code": code, "cursor": cursor}


def _listed(entries: Sequence[str] | None) -> list[str]:
    return [entries] if isinstance(entries, str) else list(entries or ())


class SessionMethods:
    async def _forward(self, method: str, **arguments: Any) -> Any:
        raise NotImplementedError

    @_route("POST", "complete")
    async def complete(self, code: str, cursor: int | None = None, *, language: str | None = None) -> dict[str, Any]:
        """Ask the kernel how the code could go on. Nothing is run.

        Args:
            code: The unfinished code.
            cursor: The place to complete at, counted in characters. By default it is the end.
            language: By default, the session's.

        Returns:
            The content of Jupyter's `complete_reply`: `matches`, `cursor_start` and `cursor_end`.
        """
        return dict(await self._forward("complete", **_place(code, cursor), language=language))

    @_route("POST", "inspect", key="text")
    async def inspect(self, code: str, cursor: int | None = None, *, language: str | None = None) -> str:
        """Return the help for the name at the cursor, or "" if there is none. The arguments are those of `complete`."""
        return str(await self._forward("inspect", **_place(code, cursor), language=language))

    @_route("POST", "install")
    async def install(
        self, packages: Sequence[str] | None = None, *, r_packages: Sequence[str] | None = None
    ) -> dict[str, list[str]]:
        """Add packages, once any running cell has ended. Variables and files are kept.

        Args:
            packages: pip requirements, as for the setting of that name.
            r_packages: R packages from conda-forge.

        Returns:
            All that the session now has beyond its image, as `name==version`, under `packages` and `r_packages`.

        Raises:
            PackageError: They cannot be installed, or would replace a library that is loaded. Nothing has changed.
        """
        return dict(await self._forward("install", packages=_listed(packages), r_packages=_listed(r_packages)))

    async def download(self, name: str) -> bytes:
        """Return the content of the workspace's file `name`. A running cell is not waited for.

        Raises:
            MissingFileError: There is no such file. A link is not followed.
            CapacityError: The host has no memory for it now.
        """
        return bytes(await self._forward("download", name=check_name(name)))

    @_route("GET", "files", key="files")
    async def list_files(self) -> dict[str, int]:
        """Return the size of each of the workspace's files by its name. A running cell is not waited for."""
        return dict(await self._forward("list_files"))

    @_route("POST", "interrupt")
    async def interrupt(self) -> None:
        """Stop the running cell, as its deadline would. Its result has the exit code 130.

        With no cell running, this does nothing.
        """
        await self._forward("interrupt")

    @_route("POST", "finish", key="changed")
    async def finish(self) -> list[str]:
        """End each language as a script ends, so that open files are written out. Then do what `reset` does.

        Threads and exit handlers have a second.

        Returns:
            The names of the workspace's files that have changed since the last cell.
        """
        return list(await self._forward("finish"))

    @_route("POST", "reset")
    async def reset(self) -> None:
        """Kill every process, and forget every variable in every language. The files stay."""
        await self._forward("reset")
