"""What a notebook is made from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Output = dict[str, Any]  # In nbformat's form.


@dataclass(frozen=True)
class CellRecord:
    """A cell that has run. The fields are those of its `Result`."""

    code: str
    language: str
    status: str
    exit_code: int
    error_name: str | None
    state_lost: bool
    started_at: float
    duration_ms: float
    outputs: list[Output]
    tool_calls: list[dict[str, Any]]
    environment: dict[str, Any]
    invocation: dict[str, Any] = field(repr=False)
    image_record: dict[str, Any] | None = field(repr=False)
    secrets: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class InputFile:
    """A file that was put in the workspace. Only a small one keeps its `data`."""

    name: str
    size: int
    sha256: str
    data: bytes | None = field(default=None, repr=False)
    executable: bool = False


@dataclass(frozen=True)
class Note:
    markdown: str


class Reset:
    """The session's variables were forgotten at this point."""


Entry = CellRecord | InputFile | Note | Reset
