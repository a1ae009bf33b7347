"""A session's notebook so far, as a snapshot and the server's clients get it: JSON, without the values of `env=`."""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.names import check_name
from kernelexec.common.sizes import MIB
from kernelexec.export.code_cells import invocation_without_secrets
from kernelexec.export.entries import CellRecord, Entry, InputFile, Note, Reset
from kernelexec.export.redaction import SHORTEST_IN_CODE, Redactor
from kernelexec.snapshots.manifest import Count, Moment, StoredModel, StoredOutput, check_cost

MOST_BYTES = 512 * MIB


def _known_language(name: str) -> str:
    if name not in LANGUAGES:
        raise ValueError("the language is not known")
    return name


def _valid_base64(text: str) -> str:
    base64.b64decode(text)
    return text


_Base64 = Annotated[str, AfterValidator(_valid_base64)]


class _Environment(TypedDict):
    __pydantic_config__ = ConfigDict(extra="allow")  # type: ignore[misc]

    image: str
    packages: NotRequired[list[str]]
    r_packages: NotRequired[list[str]]


class _Invocation(TypedDict, total=False):
    args: list[str]
    script: bool
    stdin: str
    stdin_base64: _Base64
    lacks_stdin: bool


class _ToolCall(TypedDict):
    name: str
    arguments: Any
    result: Any
    error: str | None
    duration_ms: float
    complete: bool


class _Cell(StoredModel):
    kind: Literal["cell"]
    code: str
    language: Annotated[str, AfterValidator(_known_language)]
    status: str
    exit_code: int
    error_name: str | None
    state_lost: bool
    started_at: Moment
    duration_ms: Annotated[float, Field(ge=0, lt=2**40)]
    outputs: list[StoredOutput]
    tool_calls: list[_ToolCall]
    environment: _Environment
    invocation: _Invocation
    env_names: list[str]


class _File(StoredModel):
    kind: Literal["file"]
    name: Annotated[str, AfterValidator(check_name)]
    size: Count
    sha256: str
    data: _Base64 | None
    executable: bool


class _Note(StoredModel):
    kind: Literal["note"]
    markdown: str


class _Reset(StoredModel):
    kind: Literal["reset"]


class _History(StoredModel):
    entries: list[Annotated[_Cell | _File | _Note | _Reset, Field(discriminator="kind")]]
    images: dict[str, dict[str, Any] | None]  # The spec and lock, by the image's id.


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr).encode(errors="replace")


class _Encoder:
    def __init__(self, secrets: dict[str, str]) -> None:
        self._in_code = Redactor(secrets, SHORTEST_IN_CODE)
        self._in_outputs = Redactor(secrets)

    def encode(self, entry: Entry) -> bytes:
        if isinstance(entry, CellRecord):
            return _json(self._cell(entry))
        if isinstance(entry, InputFile):
            is_kept = entry.data is not None and not self._in_code.found_in(entry.data)
            data = base64.b64encode(entry.data or b"").decode() if is_kept else None
            return _json(vars(entry) | {"kind": "file", "data": data})
        if isinstance(entry, Note):
            return _json({"kind": "note", "markdown": self._in_code.value(entry.markdown)})
        return _json({"kind": "reset"})

    def _cell(self, record: CellRecord) -> dict[str, Any]:
        fields = {name: value for name, value in vars(record).items() if name not in ("secrets", "image_record")}
        return fields | {
            "kind": "cell",
            "code": self._in_code.value(record.code),
            "outputs": list(map(self._in_outputs.fields, record.outputs)),
            "tool_calls": list(map(self._in_outputs.fields, record.tool_calls)),
            "invocation": invocation_without_secrets(record.invocation, self._in_outputs),
            "env_names": sorted(record.secrets),
        }


def encode(entries: Sequence[Entry], variables: dict[str, str]) -> bytes:
    records = [entry for entry in entries if isinstance(entry, CellRecord)]
    encoder = _Encoder({name: value for record in records for name, value in record.secrets.items()} | variables)
    images = {record.environment["image"]: record.image_record for record in records}
    return b'{"entries":[%b],"images":%b}' % (b",".join(map(encoder.encode, entries)), _json(images))


def decode(encoded: bytes) -> list[Entry]:
    """Raises ValueError if it is not a history."""
    check_cost(encoded, "its notebook")
    history = _History.model_validate_json(encoded)
    return list(map(functools.partial(_entry_of, history), history.entries))


def _entry_of(history: _History, stored: _Cell | _File | _Note | _Reset) -> Entry:
    fields = {name: value for name, value in vars(stored).items() if name not in ("kind", "env_names")}
    if isinstance(stored, _Cell):
        image_record = history.images.get(stored.environment["image"])
        return CellRecord(**fields, image_record=image_record, secrets=dict.fromkeys(stored.env_names, ""))
    if isinstance(stored, _File):
        fields["data"] = None if stored.data is None else base64.b64decode(stored.data)
        return InputFile(**fields)
    return Note(**fields) if isinstance(stored, _Note) else Reset()
