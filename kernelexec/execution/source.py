"""What is sent to be run: a cell's code, and what a script is given beside it."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelexec.common.reading import from_base64
from kernelexec.common.sizes import MIB, size_text
from kernelexec.common.text import check_code
from kernelexec.errors import InputError

MOST_STDIN_BYTES = 64 * MIB
_MOST_ARGUMENT_BYTES = 100_000


@dataclass(frozen=True)
class Extras:
    """What the server's other protocols ask of a cell. The server has checked it against its ceilings."""

    context: str = ""  # Names one more kernel of the cell's language, with a state of its own.
    folder: str | None = None  # Where a new kernel starts, if not in the workspace.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # For this cell alone.
    seconds: float | None = None  # In place of `timeout`. It may be below `min_timeout`.
    excused_seconds: float = 0  # Time spent waiting for a CPU puts the deadline off, by at most this.
    has_grace: bool = True  # Without, it is killed at its deadline, and not interrupted first.
    attaches: bool = True
    table_cells: int | None = None  # In place of `max_table_cells`.
    imitates_e2b: bool = False  # The listener gets each display's values: of lists, dicts and charts too.


@dataclass(frozen=True)
class Source:
    code: str
    stdin: bytes = field(default=b"", repr=False)
    args: tuple[str, ...] = ()
    script: bool = False
    extras: Extras = field(default=Extras(), repr=False)

    @classmethod
    def checked(cls, code: object, stdin: object = None, args: object = None, script: object = None) -> Source:
        if not isinstance(script, bool | None):
            raise InputError(f"script is True or False, not {type(script).__name__}. The text to run goes in code.")
        return cls(check_code(code), _checked_stdin(stdin), _checked_arguments(args), bool(script))

    @property
    def invocation(self) -> dict[str, Any]:
        """All but the code, as a request or a notebook has it. Defaults are left out."""
        given: dict[str, Any] = {"args": list(self.args), "script": self.script}
        try:
            given["stdin"] = self.stdin.decode()
        except UnicodeDecodeError:
            given["stdin_base64"] = base64.b64encode(self.stdin).decode()
        return {name: value for name, value in given.items() if value}


def without_stdin(invocation: Mapping[str, Any]) -> dict[str, Any]:
    """For a notebook that has no room for it."""
    kept = {name: value for name, value in invocation.items() if name not in ("stdin", "stdin_base64")}
    return kept if len(kept) == len(invocation) else kept | {"lacks_stdin": True}


def keywords_of(invocation: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `run` for a `Source.invocation`."""
    keywords = {name: invocation.get(name) for name in ("stdin", "args", "script")}
    if invocation.get("stdin_base64") is None:
        return keywords
    if keywords["stdin"] is not None:
        raise InputError("Give stdin or stdin_base64, and not both.")
    return keywords | {"stdin": from_base64(invocation["stdin_base64"], "stdin_base64")}


def _checked_stdin(stdin: object) -> bytes:
    if isinstance(stdin, str):
        stdin = stdin.encode(errors="replace")
    if not isinstance(stdin, bytes | bytearray | memoryview | None):
        raise InputError(f"stdin takes text or bytes, not {type(stdin).__name__}.")
    data = bytes(stdin or b"")
    if len(data) > MOST_STDIN_BYTES:
        raise InputError(f"stdin is over {size_text(MOST_STDIN_BYTES)}. Pass large data with files=.")
    return data


def _checked_arguments(args: object) -> tuple[str, ...]:
    if args is None:
        return ()
    if isinstance(args, str) or not isinstance(args, Sequence) or not all(isinstance(word, str) for word in args):
        raise InputError("args takes a list of strings, such as ['-n', '2'].")
    try:
        encoded = [word.encode() for word in args]
    except UnicodeEncodeError:
        raise InputError("An argument is not valid Unicode text.") from None
    if any(b"\0" in word for word in encoded):
        raise InputError("An argument holds a NUL character, which no program can be given.")
    if sum(len(word) + 1 for word in encoded) > _MOST_ARGUMENT_BYTES:
        raise InputError(f"The arguments are over {_MOST_ARGUMENT_BYTES:,} bytes. Pass large data with stdin=.")
    return tuple(map(str.__str__, args))  # Plain text, even of an enum.
