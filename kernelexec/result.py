"""What a cell gives back."""

from __future__ import annotations

import html
import itertools
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import pybase64

from kernelexec.common.names import check_name, portable_part
from kernelexec.errors import KernelExecError
from kernelexec.export.entries import CellRecord, Entry, InputFile, Note, Output

# The fields of a Result that `to_dict` copies as they are.
_PLAIN_DETAILS = (
    "exit_code", "duration_ms", "truncated", "state_lost", "line", "language", "started_at", "environment",
    "stdout", "stderr", "outputs",
)  # fmt: skip
# What is kept of a name that gets a number, so that it stays within 255 bytes.
_STEM_BYTES, _SUFFIX_CHARACTERS = 200, 12


class Status(StrEnum):
    """How a cell ended. Each member equals its name in lower case, so `result.status == "ok"` works."""

    OK = "ok"
    ERROR = "error"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class ErrorInfo:
    """Why a cell did not succeed.

    Attributes:
        name: The exception's class, or `ERROR` in R. Or else `ExitCode`, `Timeout`, `Crashed`, `OutOfMemory`
            or `NotStarted`.
        message: The exception's message, or what kernelexec found.
        traceback: As the language prints it. Empty if there is none.
    """

    name: str
    message: str
    traceback: str = ""


@dataclass(frozen=True)
class ToolCall:
    """One call that a cell made to a tool of the host.

    Attributes:
        name: The tool's name.
        arguments: A dict of named arguments, or a pair of the positional and the named ones.
        result: What the tool returned, as JSON types.
        error: Why the call failed, or None.
        duration_ms: How long the tool took.
        complete: False if the arguments or the result were too large to keep, and are None.
    """

    name: str
    arguments: Any
    result: Any = None
    error: str | None = None
    duration_ms: float = 0.0
    complete: bool = True


@dataclass(frozen=True)
class Lost:
    """Something that did not come along in a snapshot.

    Attributes:
        language: The language whose state had it. None for a file, a process or a package.
        name: A variable's name, a file's path, a process's command, or what else it was.
        reason: Why it is lost.
    """

    language: str | None
    name: str
    reason: str


@dataclass(frozen=True)
class Table:
    """The values of a data frame that a cell displayed, as JSON types.

    A missing value is None. A date, an infinity or whatever else JSON has no type for is text.

    Attributes:
        columns: Each column's values, by its name. They are the first rows, as far as `max_table_cells` reaches.
        index: The rows' labels, or None if they are only numbered.
        row_count: How many rows the whole frame has.
    """

    columns: dict[str, list[Any]]
    index: list[Any] | None
    row_count: int

    @property
    def truncated(self) -> bool:
        """The frame has more rows than these."""
        return any(len(values) < self.row_count for values in self.columns.values())


class Chunk(str):
    """A piece of a running cell's output, as `on_output` is given it. It is a string, so it can be printed.

    Attributes:
        kind: `stdout`, `stderr`, `display`, `update`, `clear`, `error` or `notice`.
        output: For a display, update, clear or error, the Jupyter message's content, with its type in
            `output_type`. Otherwise None.
    """

    kind: str
    output: Output | None

    def __new__(cls, text: str, kind: str = "stdout", output: Output | None = None) -> Self:
        chunk = super().__new__(cls, text)
        chunk.kind = kind
        chunk.output = output
        return chunk


class Listener(Protocol):
    """Takes a running cell's chunks on the core loop, for a reader that may be slower."""

    @property
    def is_full(self) -> bool:
        """True while the reader lags, and the cell should be held back."""

    def push(self, chunk: Chunk) -> None: ...

    def end_backpressure(self) -> None:
        """Never be full again. What does not fit is cut, and the cut announced."""


Origin = Literal["workspace", "elsewhere", "display"]


@dataclass(frozen=True)
class Attachment:
    """Something that a cell displayed, such as a plot, or a file that it made or changed.

    Attributes:
        name: A relative path with forward slashes, such as `out/totals.csv` or `figure-1.png`.
        mime_type: By the content for the usual pictures, and otherwise by the name.
        data: The content.
        executable: Whether the file was a program.
        origin: `workspace` for a file there, `elsewhere` for a plot under /tmp or the home folder, or `display`.
    """

    name: str
    mime_type: str
    data: bytes = field(repr=False)
    executable: bool = field(default=False, repr=False)
    origin: Origin = field(default="workspace", repr=False, compare=False)

    def save(self, folder: str | os.PathLike[str] = ".") -> Path:
        """Write the attachment below `folder`, which is made if need be, and return its path.

        Nothing is overwritten: a name that is taken gets a number. Whatever some system would misread
        in the name, such as a backslash or a colon, becomes `_`.
        """
        *parents, name = map(portable_part, check_name(self.name).split("/"))
        parent = Path(folder)
        parent.mkdir(parents=True, exist_ok=True)
        for part in parents:
            parent = next(filter(_can_be_folder, _with_numbers(parent / part)))
            parent.mkdir(exist_ok=True)
        path = next(path for path in _with_numbers(parent / name) if not os.path.lexists(path))
        mode = 0o777 if self.executable else 0o666
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(self.data)
        return path

    def to_dict(self) -> dict[str, Any]:
        """As JSON types, with `data` in base64. `executable` and `origin` are left out at their defaults."""
        entry: dict[str, Any] = {"name": self.name, "mime_type": self.mime_type}
        entry["data"] = pybase64.b64encode_as_string(self.data)
        if self.executable:
            entry["executable"] = True
        if self.origin != "workspace":
            entry["origin"] = self.origin
        return entry

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> Self:
        """The attachment that `to_dict` gave `entry` for."""
        data = pybase64.b64decode(entry["data"])
        return cls(
            entry["name"], entry["mime_type"], data, entry.get("executable", False), entry.get("origin", "workspace")
        )


def _can_be_folder(path: Path) -> bool:
    """The cell chose the name, so a link is never followed."""
    return not path.is_symlink() and (path.is_dir() or not path.exists())


def _with_numbers(path: Path) -> Iterator[Path]:
    yield path
    stem = path.stem.encode()[:_STEM_BYTES].decode(errors="ignore")
    for number in itertools.count(2):
        yield path.with_name(f"{stem}-{number}{path.suffix[:_SUFFIX_CHARACTERS]}")


@dataclass
class Result:
    """All that came of one cell. A cell that fails gives a `Result` too, and raises nothing.

    Attributes:
        status: `ok`, `error`, `timeout`, `crashed` or `out_of_memory`.
        exit_code: What a script would give. It is 124 at the deadline, and 128 + a signal.
        output: What a model should read: streams, values, the error and notices, in order and as plain text.
        stdout: As the cell wrote it.
        stderr: As the cell wrote it. An uncaught error's traceback is in `error` instead.
        outputs: As a notebook would store them.
        error: Why the cell did not succeed, or None.
        attachments: What it displayed, then the files that it made or changed.
        duration_ms: The cell's own wall time.
        truncated: Something was cut or left out, and `output` says what.
        state_lost: In a session, a kernel's variables are gone.
        lost: For the first cell after a session was resumed, forked or revived, what did not come along.
        tables: The values of each data frame that it displayed, in order.
        limits_reached: The names of the settings whose limits the sandbox met, such as `memory` or `disk`.
        line: The line that was running at the deadline, if that is known.
        tool_calls: The calls that the cell made to the host's tools.
        language: The language of the cell.
        started_at: In seconds since the epoch.
        environment: The image, the runtime, the extra packages, and the versions of kernelexec, Python and R.
        code: The cell's text.
        invocation: Its `stdin`, `args` and `script`, for `save_notebook`.
        image_record: The image's spec and lock, for `save_notebook`.
        inputs: The files that the workspace was given, for `save_notebook`.
        secrets: The values of `env=`, kept only so that `save_notebook` can leave them out.
    """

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
    line: int | None = field(default=None, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False)
    language: str = field(default="python", repr=False)
    started_at: float = field(default=0.0, repr=False)
    environment: dict[str, Any] = field(default_factory=dict, repr=False)
    code: str = field(default="", repr=False)
    invocation: dict[str, Any] = field(default_factory=dict, repr=False)
    image_record: dict[str, Any] | None = field(default=None, repr=False)
    inputs: list[InputFile] = field(default_factory=list, repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    lost: list[Lost] = field(default_factory=list, repr=False)
    tables: list[Table] = field(default_factory=list, repr=False)
    limits_reached: list[str] = field(default_factory=list, repr=False)

    @property
    def images(self) -> list[Attachment]:
        """The attachments that are pictures. One that was both saved and shown comes once."""
        return [attachment for attachment in self.attachments if attachment.mime_type.startswith("image/")]

    def raise_for_status(self) -> Self:
        """Return this result if the cell succeeded.

        Raises:
            CellTimeoutError: It was stopped at its deadline.
            CellError: It failed in any other way.
        """
        if self.status == Status.OK:
            return self
        kind = CellTimeoutError if self.status == Status.TIMEOUT else CellError
        raise kind(f"{self.error.name}: {self.error.message}" if self.error else self.status, self)

    def save_notebook(self, path: str | os.PathLike[str], *, note: str | None = None) -> Path:
        """Write this cell, with its input files and outputs, as a notebook, and return the path.

        Args:
            path: The file to write. One that is there is replaced.
            note: Markdown to put before the cell.

        Raises:
            NotebookError: The file cannot be written.
        """
        from kernelexec.export.notebook import build_notebook, write_notebook  # nbformat is slow to import.

        entries: list[Entry] = [Note(note)] if note else []
        return write_notebook(build_notebook([*entries, *self.inputs, cell_record(self)]), path)

    def to_dict(self) -> dict[str, Any]:
        """As JSON types: `output`, `attachments` with their data in base64, and the rest under `details`."""
        details = {name: getattr(self, name) for name in _PLAIN_DETAILS}
        details["status"] = self.status.value
        details["error"] = asdict(self.error) if self.error else None
        details["tool_calls"] = [asdict(call) for call in self.tool_calls]
        details["lost"] = [asdict(item) for item in self.lost]
        details["tables"] = [dict(vars(table)) for table in self.tables]
        details["limits_reached"] = self.limits_reached
        attachments = [attachment.to_dict() for attachment in self.attachments]
        return {"output": self.output, "details": details, "attachments": attachments}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The result that `to_dict` gave `data` for, less its `code` and what only `save_notebook` needs."""
        details = data["details"]
        return cls(
            output=data["output"],
            status=Status(details["status"]),
            error=ErrorInfo(**details["error"]) if details["error"] else None,
            tool_calls=[ToolCall(**call) for call in details["tool_calls"]],
            lost=[Lost(**item) for item in details.get("lost", ())],
            tables=[Table(**table) for table in details.get("tables", ())],
            limits_reached=details.get("limits_reached", []),
            attachments=[Attachment.from_dict(entry) for entry in data["attachments"]],
            **{name: details[name] for name in _PLAIN_DETAILS},
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """For the caller's own notebook. None of the cell's HTML goes there, as it is not to be trusted."""
        text = self.output or f"[{self.status.value}]"
        unnamed = [repr(attachment.name) for attachment in self.attachments if attachment.name not in text]
        if unnamed:
            text = f"{text.rstrip()}\n[Attachments: {', '.join(unnamed)}]"
        bundle = {"text/plain": text, "text/html": f"<pre>{html.escape(text)}</pre>"}
        for image in self.images:
            data = pybase64.b64encode_as_string(image.data)
            # In an <img>, the scripts of an SVG do not run.
            bundle["text/html"] += f'<img src="data:{html.escape(image.mime_type)};base64,{data}">'
            if image.mime_type in ("image/png", "image/jpeg"):  # For viewers that show no HTML.
                bundle.setdefault(image.mime_type, data)
        return bundle


def cell_record(result: Result) -> CellRecord:
    """What a notebook needs of a result."""
    return CellRecord(
        code=result.code,
        language=result.language,
        status=result.status.value,
        exit_code=result.exit_code,
        error_name=result.error.name if result.error else None,
        state_lost=result.state_lost,
        started_at=result.started_at,
        duration_ms=result.duration_ms,
        outputs=result.outputs,
        tool_calls=[dict(vars(call)) for call in result.tool_calls],
        environment=result.environment,
        invocation=result.invocation,
        image_record=result.image_record,
        secrets=result.secrets,
    )


class CellError(KernelExecError):
    """A cell did not succeed.

    Attributes:
        result: What the cell left. None if it ran in a provider's own tool.
    """

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class CellTimeoutError(CellError):
    """A cell was stopped at its deadline."""
