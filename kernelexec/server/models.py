"""The bodies of requests and responses, which are also the OpenAPI schema."""

from __future__ import annotations

from collections.abc import Iterable, ValuesView
from typing import Annotated, Any, get_origin

from pydantic import BaseModel, ByteSize, ConfigDict, Field, create_model, model_validator

from kernelexec.backends.protocol import Upload
from kernelexec.common.reading import from_base64
from kernelexec.config import Settings
from kernelexec.config.scope import Layer, Request
from kernelexec.config.settings import SCOPES, names_in
from kernelexec.errors import InputError

_MOST_FAULTS = 100
# What a request may send for a setting of each type. Numbers may be text, as from a command line.
_JSON_TYPES: dict[Any, Any] = {
    str: str,
    bool: bool,
    int: int | str,
    ByteSize: Annotated[int | str, Field(description="bytes, or text such as '512MiB'")],
    tuple: list[str] | str,
    dict: dict[str, str],
}


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _stop_at_many_faults(cls, body: Any) -> Any:
        """Pydantic would describe each one, at a kilobyte apiece."""
        if isinstance(body, dict):
            entries = (value.values() if isinstance(value, dict) else value for value in body.values())
            groups = [group for group in entries if isinstance(group, list | ValuesView)]
            if len(body) + sum(not isinstance(entry, str) for group in groups for entry in group) > _MOST_FAULTS:
                raise ValueError("it has too many fields, or too many entries that are not text")
        return body


def _model_of_settings(title: str, names: Iterable[str]) -> Any:
    fields: dict[str, Any] = {}
    for name in names:
        setting = Settings.model_fields[name]
        json_type = _JSON_TYPES.get(get_origin(setting.annotation) or setting.annotation, float | str)
        fields[name] = (json_type | None, Field(default=None, description=setting.description))
    return create_model(title, __base__=RequestBody, **fields)


CellSettings = _model_of_settings("CellSettings", names_in(Layer.CELL))
SandboxSettings = _model_of_settings(
    "SandboxSettings", [name for name, scope in SCOPES.items() if scope.request is not Request.NOTHING]
)


class Sandbox(SandboxSettings):  # type: ignore[misc,valid-type]
    """The settings that a request may name. None may be looser than the operator's."""


class Files(RequestBody):
    files: dict[str, str] | None = Field(default=None, description="the content of each file, in base64")
    executable: list[str] | None = Field(default=None, description="the names of the files that are programs")

    def uploads(self) -> dict[str, Upload]:
        uploads = {}
        programs = set(self.executable or ())
        for name, text in (self.files or {}).items():
            uploads[name] = Upload(from_base64(text, f"The content of the file {name!r}"), name in programs)
        if not programs <= uploads.keys():
            raise InputError(f"executable names {min(programs - uploads.keys())!r}, which is not among the files.")
        return uploads


class SandboxWithFiles(Files, Sandbox):
    pass


class Warming(Sandbox):
    code: str = ""


class Cell(CellSettings):  # type: ignore[misc,valid-type]
    code: str = Field(examples=["print(6 * 7)"])
    stdin: str | None = Field(default=None, description="the cell's standard input, as text")
    stdin_base64: str | None = Field(default=None, description="or as bytes")
    args: list[str] | None = Field(default=None, description="its command-line arguments")
    script: bool | None = Field(default=None, description="no last value or magics, and any traceback on stderr")
    stream: bool = Field(default=False, description="answer with server-sent events: output, then result or error")


class Call(Cell, SandboxWithFiles):
    pass


class Variables(RequestBody):
    env: dict[str, str]


class Note(RequestBody):
    markdown: str


class Fork(RequestBody):
    count: int = Field(default=1, ge=1)


class Lost(BaseModel):
    language: str | None
    name: str
    reason: str


class Table(BaseModel):
    columns: dict[str, list[Any]]
    index: list[Any] | None
    row_count: int


class Details(BaseModel):
    status: str
    exit_code: int
    duration_ms: float
    truncated: bool
    state_lost: bool
    lost: list[Lost]
    line: int | None
    language: str
    stdout: str
    stderr: str
    error: dict[str, str] | None
    outputs: list[dict[str, Any]]
    tool_calls: list[dict[str, Any]]
    tables: list[Table]
    limits_reached: list[str]


class Attachment(BaseModel):
    name: str
    mime_type: str
    data: str = Field(description="base64")
    executable: bool = False
    origin: str = "workspace"


class Result(BaseModel):
    output: str
    details: Details
    attachments: list[Attachment]


class Opened(BaseModel):
    id: str
    idle_timeout: float
    files: list[str] = Field(description="the names of those that it has been given")


class Listed(BaseModel):
    id: str
    is_parked: bool
    last_used: float
    size: int


class Cause(BaseModel):
    type: str
    message: str


class Failure(BaseModel):
    error: Cause


# For the `responses` of routes.
Responses = dict[int | str, Any]
FAILURES: Responses = {"4XX": {"model": Failure}, 503: {"model": Failure}}
RESULT: Responses = {200: {"model": Result, "content": {"text/event-stream": {}}}}
BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
DOWNLOAD: Responses = {200: {"content": BYTES}}
