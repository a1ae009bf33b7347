"""What a snapshot says of itself. It may be forged, so every field is checked and bounded."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from kernelexec.common.sizes import MIB, size_text
from kernelexec.result import Lost

_MOST_STRUCTURE_BYTES = 384 * MIB  # Above what a session keeps of its history.
MOST_INSTALLS = 1000
Count = Annotated[int, Field(ge=0, lt=2**53)]
Moment = Annotated[float, Field(ge=0, lt=2**37)]  # In seconds since the epoch, up to a year that dates can hold.
_Word = Annotated[str, StringConstraints(max_length=1000)]


def check_cost(structure_bytes: int, what: str) -> None:
    if structure_bytes > _MOST_STRUCTURE_BYTES:
        raise ValueError(f"{what} would take more than {size_text(_MOST_STRUCTURE_BYTES)} to read")


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class StoredOutput(TypedDict):
    """As a notebook has it. These are the fields that kernelexec reads."""

    __pydantic_config__ = ConfigDict(extra="allow")  # type: ignore[misc]

    output_type: Literal["stream", "display_data", "execute_result", "error"]
    name: NotRequired[Literal["stdout", "stderr"]]
    text: NotRequired[str]
    data: NotRequired[dict[str, Any]]


class Part(StoredModel):
    """A stretch of the file."""

    offset: Count
    size: Count


class LanguagePart(Part):
    libraries: list[_Word]  # Those in use, which choose the template.
    names: list[_Word]  # Of its variables, for when no kernel can open the part.


class Packages(StoredModel):
    packages: tuple[_Word, ...] = ()
    r_packages: tuple[_Word, ...] = ()


class Mask(StoredModel):
    """The marker stands in the parts for one spelling of a value of `env=`."""

    name: _Word
    marker: Annotated[str, StringConstraints(pattern=r"^[a-z]{12,}$")]
    digest: _Word  # Of that spelling, to tell whether whoever resumes has the same value.


class Manifest(StoredModel):
    saved_at: Moment
    image: _Word
    cell_count: Count
    files: Part
    has_workspace_files: bool
    languages: dict[_Word, LanguagePart] = Field(max_length=100)  # A further kernel's is `LANGUAGE:CONTEXT`.
    # What was asked for as the session opened, and then by each `install`. The pins are what that came to.
    installs: list[Packages] = Field(min_length=1, max_length=MOST_INSTALLS)
    pins: Packages
    masks: list[Mask] = Field(default=[], max_length=10_000)
    salt: _Word = ""
    # What the next cell's result is still to tell.
    lost: list[Lost]
    is_rolled_back: bool
    unread_outputs: list[StoredOutput]

    @property
    def end_of_parts(self) -> int:
        return max(part.offset + part.size for part in (self.files, *self.languages.values()))
