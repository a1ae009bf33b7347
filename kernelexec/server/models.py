"""The bodies of requests and responses, which are also the OpenAPI schema."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ..config import Language

Size = Annotated[int | str | None, Field(description="bytes, or text such as '512MiB'")]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Choice(_Request):
    language: str | None = Field(default=None, examples=["python", "r", "bash"])
    timeout: float | str | None = None


class Tightening(_Choice):
    """The settings that a request may name. None may be looser than the operator's."""

    env: dict[str, str] | None = None
    packages: list[str] | str | None = None
    allow_internet: bool | None = None
    allow_hosts: list[str] | None = None
    memory: Size = None
    disk: Size = None
    max_attachment_bytes: Size = None
    cpus: int | str | None = None
    processes: int | str | None = None
    open_files: int | str | None = None
    max_files: int | str | None = None
    max_output_chars: int | str | None = None
    max_stream_chars: int | str | None = None
    max_attachments: int | str | None = None


class WithFiles(Tightening):
    files: dict[str, str] | None = Field(default=None, description="the content of each file, in base64")
    executable: list[str] | None = Field(default=None, description="the names of the files that are programs")


class Warming(Tightening):
    code: str = ""


class Cell(_Choice):
    code: str = Field(examples=["print(6 * 7)"])
    stream: bool = Field(
        default=False, description="answer with server-sent events: output, then result or error"
    )


class Call(Cell, WithFiles):
    pass


class Completion(_Request):
    code: str
    cursor: int | None = None
    language: str | None = None


class Details(BaseModel):
    status: str
    exit_code: int
    duration_ms: float
    truncated: bool
    state_lost: bool
    line: int | None
    language: Language
    stdout: str
    stderr: str
    error: dict[str, str] | None
    outputs: list[dict[str, Any]]
    tool_calls: list[dict[str, Any]]


class Attachment(BaseModel):
    name: str
    mime_type: str
    data: str = Field(description="base64")
    executable: bool = False


class Result(BaseModel):
    output: str
    details: Details
    attachments: list[Attachment]


class Opened(BaseModel):
    id: str
    idle_timeout: float


class Listing(BaseModel):
    files: dict[str, int]


class Cause(BaseModel):
    type: str
    message: str


class Failure(BaseModel):
    error: Cause
