"""A session's notebook so far, as a snapshot and the server's clients get it, without the values of `env=`.

It is lines of JSON, so that it can be written and read with little more memory than its entries take.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from kernelexec.common import headroom
from kernelexec.common.json_cost import structure_cost, text_cost_by_string
from kernelexec.common.json_pieces import json_pieces
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.names import check_name
from kernelexec.common.sizes import MIB
from kernelexec.export.code_cells import invocation_without_secrets
from kernelexec.export.entries import CellRecord, Entry, InputFile, Note, Reset
from kernelexec.export.redaction import SHORTEST_IN_CODE, Redactor
from kernelexec.snapshots.manifest import Count, Moment, StoredModel, StoredOutput, check_cost

MOST_BYTES = 512 * MIB
_READING = "read the session's notebook"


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


class _Line(StoredModel):
    entries: list[Annotated[_Cell | _File | _Note | _Reset, Field(discriminator="kind")]]
    images: dict[str, dict[str, Any] | None]  # The spec and lock, by the image's id. Later lines may refer to them.
    count: Count | None = None  # Of all lines' entries.


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr).encode(errors="replace")


class _Encoder:
    def __init__(self, secrets: dict[str, str]) -> None:
        self._in_code = Redactor(secrets, SHORTEST_IN_CODE)
        self._in_outputs = Redactor(secrets)

    def fields_of(self, entry: Entry) -> dict[str, Any]:
        if isinstance(entry, CellRecord):
            return self._cell(entry)
        if isinstance(entry, InputFile):
            is_kept = entry.data is not None and not self._in_code.found_in(entry.data)
            data = base64.b64encode(entry.data or b"").decode() if is_kept else None
            return vars(entry) | {"kind": "file", "data": data}
        if isinstance(entry, Note):
            return {"kind": "note", "markdown": self._in_code.value(entry.markdown)}
        return {"kind": "reset"}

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


def encode(entries: Sequence[Entry], variables: dict[str, str]) -> Iterator[bytes]:
    records = [entry for entry in entries if isinstance(entry, CellRecord)]
    encoder = _Encoder({name: value for record in records for name, value in record.secrets.items()} | variables)
    images = {record.environment["image"]: record.image_record for record in records}
    yield _json({"entries": [], "images": images, "count": len(entries)})
    for entry in entries:
        yield b"\n"
        yield from json_pieces({"entries": [encoder.fields_of(entry)], "images": {}}, _json)


def decode(pieces: Iterable[bytes]) -> list[Entry]:
    """The pieces may be cut anywhere. Raises ValueError if they are not a history. This blocks."""
    entries: list[Entry] = []
    images: dict[str, dict[str, Any] | None] = {}
    all_structure = 0
    count = None
    for lines in _whole_lines(pieces):
        with headroom.needing(2 * len(lines), _READING):
            structure = structure_cost(lines)
        all_structure += structure
        check_cost(all_structure, "its notebook")
        with headroom.needing(len(lines) + structure + text_cost_by_string(lines), _READING):
            for line in map(_Line.model_validate_json, lines.split(b"\n")):
                images |= line.images
                count = count or line.count
                entries += (_entry_of(images, stored) for stored in line.entries)
    if count and count != len(entries):
        raise ValueError("its notebook is cut short")
    return entries


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Without the last one's line break. One that spans pieces comes alone, so that nothing need copy it."""
    begun: list[bytes] = []
    for piece in pieces:
        with headroom.needing(len(piece), _READING):
            end_of_begun, line_break, rest = piece.partition(b"\n")
        begun.append(end_of_begun)
        if not line_break:
            continue
        yield _taken(begun)
        lines, line_break, start_of_next = rest.rpartition(b"\n")
        if line_break:
            yield lines
        begun.append(start_of_next)
    yield _taken(begun)


def _taken(pieces: list[bytes]) -> bytes:
    """Join them, and empty the list."""
    with headroom.needing(sum(map(len, pieces)), _READING):
        joined = b"".join(pieces)
    pieces.clear()
    return joined


def _entry_of(images: dict[str, dict[str, Any] | None], stored: _Cell | _File | _Note | _Reset) -> Entry:
    fields = {name: value for name, value in vars(stored).items() if name not in ("kind", "env_names")}
    if isinstance(stored, _Cell):
        image_record = images.get(stored.environment["image"])
        return CellRecord(**fields, image_record=image_record, secrets=dict.fromkeys(stored.env_names, ""))
    if isinstance(stored, _File):
        fields["data"] = None if stored.data is None else base64.b64decode(stored.data)
        return InputFile(**fields)
    return Note(**fields) if isinstance(stored, _Note) else Reset()
