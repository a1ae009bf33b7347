"""What a cell gives back."""

from __future__ import annotations

import base64
import html
import itertools
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from .errors import CellError, CellTimeoutError
from .names import check_name, portable_part

# An nbformat output.
Output = dict[str, Any]


class Status(StrEnum):
    OK = "ok"
    ERROR = "error"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class ErrorInfo:
    name: str
    message: str
    traceback: str = ""


@dataclass(frozen=True)
class ToolCall:
    """One call that a cell made to a tool of the host."""

    name: str
    arguments: Any
    result: Any = None
    error: str | None = None
    duration_ms: float = 0.0
    complete: bool = True  # False if the arguments or the result were too large to keep, and are None.


class Chunk(str):
    """Text for `on_output`. `kind` is `stdout`, `stderr`, `display`, `update`, `clear`, `error` or `notice`."""

    kind: str
    output: Output | None  # The Jupyter message's content, with its type in `output_type`.

    def __new__(cls, text: str, kind: str = "stdout", output: Output | None = None) -> Self:
        chunk = super().__new__(cls, text)
        chunk.kind, chunk.output = kind, output
        return chunk


@dataclass(frozen=True)
class Attachment:
    """A displayed picture, or a file that the cell made or changed."""

    name: str
    mime_type: str
    data: bytes = field(repr=False)
    executable: bool = field(default=False, repr=False)

    def save(self, folder: str | os.PathLike[str] = ".") -> Path:
        """Write into `folder` and return the path. A name that is taken gets a number.

        Whatever some system would misread in the name, such as a backslash or a colon, becomes `_`.
        """
        *parents, name = map(portable_part, check_name(self.name).split("/"))
        parent = Path(folder)
        parent.mkdir(parents=True, exist_ok=True)
        for part in parents:
            # The cell chose these names, so a link among them is never followed.
            parent = next(
                path
                for path in _numbered(parent / part)
                if not path.is_symlink() and (path.is_dir() or not path.exists())
            )
            parent.mkdir(exist_ok=True)
        path = next(path for path in _numbered(parent / name) if not os.path.lexists(path))
        mode = 0o777 if self.executable else 0o666
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(self.data)
        return path

    def to_dict(self) -> dict[str, Any]:
        entry = {"name": self.name, "mime_type": self.mime_type, "data": base64.b64encode(self.data).decode()}
        return {**entry, "executable": True} if self.executable else entry

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> Self:
        data = base64.b64decode(entry["data"])
        return cls(entry["name"], entry["mime_type"], data, entry.get("executable", False))


def _numbered(path: Path) -> itertools.chain[Path]:
    stem = path.stem.encode()[:200].decode(errors="ignore")
    others = (path.with_name(f"{stem}-{number}{path.suffix[:12]}") for number in itertools.count(2))
    return itertools.chain([path], others)


@dataclass(frozen=True)
class Input:
    """A file that was put in the workspace. Only a small one keeps its `data`, for a notebook."""

    name: str
    size: int
    sha256: str
    data: bytes | None = field(default=None, repr=False)
    executable: bool = False


@dataclass
class Result:
    status: Status
    exit_code: int
    output: str
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)
    outputs: list[Output] = field(repr=False)
    error: ErrorInfo | None
    attachments: list[Attachment]
    duration_ms: float
    truncated: bool = False
    state_lost: bool = False
    line: int | None = field(default=None, repr=False)  # The line that was running at the deadline.
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False)
    language: str = field(default="python", repr=False)
    started_at: float = field(default=0.0, repr=False)  # Seconds since the epoch.
    environment: dict[str, Any] = field(default_factory=dict, repr=False)  # The image and extra packages.
    code: str = field(default="", repr=False)
    inputs: list[Input] = field(default_factory=list, repr=False)
    # The values of `env=`, kept only so that a saved notebook can leave them out.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def images(self) -> list[Attachment]:
        return [attachment for attachment in self.attachments if attachment.mime_type.startswith("image/")]

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """For the caller's own notebook. None of the cell's HTML goes there, as it is not to be trusted."""
        text = self.output or f"[{self.status.value}]"
        pictures = [(image.mime_type, base64.b64encode(image.data).decode()) for image in self.images]
        files = [repr(item.name) for item in self.attachments if item.name not in text]
        if files:
            text = f"{text.rstrip()}\n[Attachments: {', '.join(files)}]"
        # In an <img>, the scripts of an SVG do not run.
        tags = [f'<img src="data:{html.escape(kind)};base64,{data}">' for kind, data in pictures]
        bundle = {"text/plain": text, "text/html": "".join([f"<pre>{html.escape(text)}</pre>", *tags])}
        # For viewers that show no HTML.
        bundle.update([(kind, data) for kind, data in pictures if kind in ("image/png", "image/jpeg")][:1])
        return bundle

    def raise_for_status(self) -> Self:
        if self.status == Status.OK:
            return self
        kind = CellTimeoutError if self.status == Status.TIMEOUT else CellError
        raise kind(f"{self.error.name}: {self.error.message}" if self.error else self.status, self)

    def save_notebook(self, path: str | os.PathLike[str], *, note: str | None = None) -> Path:
        """Write this cell as a notebook, after the Markdown `note` if there is one."""
        from .export.notebook import build_notebook, write_notebook

        return write_notebook(build_notebook([*([note] if note else []), *self.inputs, self]), path)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON types, with attachments in base64."""
        details = {name: getattr(self, name) for name in _PLAIN_DETAILS}
        details["status"] = self.status.value
        details["error"] = asdict(self.error) if self.error else None
        details["tool_calls"] = [asdict(call) for call in self.tool_calls]
        attachments = [attachment.to_dict() for attachment in self.attachments]
        return {"output": self.output, "details": details, "attachments": attachments}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        details = data["details"]
        return cls(
            output=data["output"],
            status=Status(details["status"]),
            error=ErrorInfo(**details["error"]) if details["error"] else None,
            tool_calls=[ToolCall(**call) for call in details["tool_calls"]],
            attachments=[Attachment.from_dict(entry) for entry in data["attachments"]],
            **{name: details[name] for name in _PLAIN_DETAILS},
        )


_PLAIN_DETAILS = (
    "exit_code", "duration_ms", "truncated", "state_lost", "line", "language", "started_at", "environment",
    "stdout", "stderr", "outputs",
)  # fmt: skip
