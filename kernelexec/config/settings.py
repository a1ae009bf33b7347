"""Each setting, with its type, default and scope. The flags and the server's rules are made from these."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kernelexec.common.folders import default_cache_dir
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.reading import explain
from kernelexec.common.sizes import GIB, KIB, MIB, default_cpus, size_text
from kernelexec.config import packages as package_names
from kernelexec.config import values
from kernelexec.config.scope import Layer, Request, Scope
from kernelexec.errors import InputError

_CALL_SECONDS = 60.0
_SESSION_SECONDS = 90.0
DAY_SECONDS = 86400.0
IDLE_SECONDS = 1800.0
_LEAST_SIZES = {"memory": 64 * MIB, "disk": MIB, "max_snapshot_bytes": KIB, "total_memory": 128 * MIB}
_MEMORY_BESIDE_FILES = 128 * MIB
_LARGEST_SIZE = 2**50

Entries = Annotated[tuple[str, ...], BeforeValidator(values.entries)]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Runtime = Literal["auto", "bubblewrap", "docker", "podman", "gvisor"]

_POOL = Scope(Layer.INTERPRETER)
_SANDBOX_LIMIT = Scope(Layer.SANDBOX, Request.LOWER)
_RESULT_LIMIT = Scope(Layer.SESSION, Request.LOWER)


class Settings(BaseModel):
    """The settings in force, as `Interpreter.offer` gives them. It cannot be changed.

    Each attribute is a keyword of `Interpreter`, and docs/settings.md explains them all.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    language: Annotated[str, BeforeValidator(values.language_name), Scope(Layer.CELL, Request.CHOOSE)] = Field(
        default="python", description=", ".join(LANGUAGES)
    )
    timeout: Annotated[_Seconds | None, Scope(Layer.CELL, Request.LOWER)] = Field(
        default=None, description="a cell's wall time in seconds (60 for a call, 90 in a session)"
    )

    # What the sandbox has.
    image: Annotated[str, BeforeValidator(values.image), Scope(Layer.RUNTIME, is_private=True, is_path=True)] = Field(
        default="standard", description=f"{', '.join(values.BUILT_IN_IMAGES)}, or the path of an image spec"
    )
    runtime: Annotated[_Runtime, BeforeValidator(values.lowered), Scope(Layer.RUNTIME)] = Field(
        default="auto", description="auto, bubblewrap, docker, podman or gvisor"
    )
    packages: Annotated[
        Entries,
        AfterValidator(package_names.requirements),
        Scope(Layer.SANDBOX, Request.BY_POLICY, repeated_flag=("--package", "REQUIREMENT")),
    ] = Field(default=(), description="extra pip requirements")
    r_packages: Annotated[
        Entries,
        AfterValidator(package_names.r_requirements),
        Scope(Layer.SANDBOX, Request.BY_POLICY, repeated_flag=("--r-package", "NAME")),
    ] = Field(default=(), description="extra R packages, from conda-forge")
    allow_packages: Annotated[Entries, Scope(Layer.SESSION, repeated_flag=("--allow-package", "NAME"))] = Field(
        default=(), description="packages that a model or a request may add: NAME, r-NAME for R, or '*'"
    )
    env: Annotated[
        dict[str, str],
        BeforeValidator(values.table),
        AfterValidator(values.variables),
        Scope(Layer.SESSION, Request.BY_POLICY, is_private=True, repeated_flag=("--env", "NAME=VALUE")),
    ] = Field(default={}, repr=False, description="environment variables of the cell")
    mounts: Annotated[
        dict[str, Path],
        BeforeValidator(values.table),
        AfterValidator(values.mounts),
        Scope(Layer.RUNTIME, repeated_flag=("--mount", "TARGET=FOLDER"), is_path=True),
    ] = Field(default={}, description="host folders to show read-only, by their path in the sandbox")
    workdir: Annotated[Path | None, AfterValidator(values.optional_folder), Scope(Layer.RUNTIME, is_path=True)] = Field(
        default=None, description="a host folder to be the workspace, which cells can change"
    )
    allow_internet: Annotated[bool, Scope(Layer.SESSION, Request.BY_POLICY)] = Field(
        default=False, description="allow HTTP and HTTPS to public addresses"
    )
    allow_hosts: Annotated[
        Entries,
        AfterValidator(values.hosts),
        Scope(Layer.SESSION, Request.BY_POLICY, repeated_flag=("--allow-host", "HOST")),
    ] = Field(default=(), description="allow only these hosts, which may be private")

    # The limits of a sandbox.
    memory: Annotated[ByteSize, _SANDBOX_LIMIT] = Field(
        default=ByteSize(2 * GIB), description="memory of a sandbox, files included"
    )
    disk: Annotated[ByteSize, _SANDBOX_LIMIT] = Field(default=ByteSize(GIB), description="space for a sandbox's files")
    cpus: Annotated[int, _SANDBOX_LIMIT] = Field(default_factory=default_cpus, ge=1, description="CPUs of a sandbox")
    processes: Annotated[int, _SANDBOX_LIMIT] = Field(
        default=512, ge=16, le=2**20, description="processes and threads of a sandbox"
    )
    open_files: Annotated[int, _SANDBOX_LIMIT] = Field(
        default=1024, ge=256, le=2**20, description="open files of each process"
    )
    max_files: Annotated[int, _SANDBOX_LIMIT] = Field(
        default=100_000, ge=64, le=2**24, description="files and folders of a sandbox"
    )
    cgroups: Annotated[bool, Scope(Layer.RUNTIME)] = Field(
        default=True, description="enforce limits with a cgroup where one can be had"
    )
    tool_concurrency: Annotated[int, Scope(Layer.SESSION)] = Field(
        default=16, ge=1, le=256, description="tool calls that run side by side"
    )

    # The limits of a result.
    max_output_chars: Annotated[int, _RESULT_LIMIT] = Field(
        default=30_000, ge=200, description="size of `output`, for a model"
    )
    max_stream_chars: Annotated[int, _RESULT_LIMIT] = Field(
        default=2_000_000, ge=200, description="size of `stdout`, of `stderr`, and of the text in `outputs`"
    )
    max_attachments: Annotated[int, _RESULT_LIMIT] = Field(default=1000, ge=0, description="attachments of one result")
    max_attachment_bytes: Annotated[ByteSize, _RESULT_LIMIT] = Field(
        default=ByteSize(256 * MIB), description="total size of a result's attachments, and of its displays"
    )
    max_table_cells: Annotated[int, _RESULT_LIMIT] = Field(
        default=10_000, ge=0, le=10_000_000, description="values of each data frame in a result's `tables`"
    )
    max_snapshot_bytes: Annotated[ByteSize, _RESULT_LIMIT] = Field(
        default=ByteSize(4 * GIB), description="size of a session's snapshot"
    )

    # Sessions that are not in use.
    state_dir: Annotated[
        Path | None, AfterValidator(values.optional_absolute), Scope(Layer.INTERPRETER, is_private=True, is_path=True)
    ] = Field(default=None, description="a folder in which idle sessions are parked")
    idle_timeout: Annotated[_Seconds | None, _POOL] = Field(
        default=None, description="seconds after which an unused session is parked, or with no state_dir closed"
    )
    keep_for: Annotated[_Seconds, _POOL] = Field(
        default=30 * DAY_SECONDS, description="seconds for which a parked session is kept after its last use"
    )
    max_parked_bytes: Annotated[ByteSize, _POOL] = Field(
        default=ByteSize(20 * GIB), description="disk that parked sessions may take"
    )

    # The pool.
    min_timeout: Annotated[_Seconds, _POOL] = Field(default=5, description="the shortest timeout that may be asked for")
    max_timeout: Annotated[_Seconds, _POOL] = Field(
        default=600, description="the longest timeout that may be asked for"
    )
    total_memory: Annotated[ByteSize | None, _POOL] = Field(
        default=None, description="memory of all sandboxes together (by default, what the machine or cgroup leaves)"
    )
    concurrency: Annotated[int | None, _POOL] = Field(
        default=None, ge=1, description="calls that run at once (by default, what fits the machine)"
    )
    queue_size: Annotated[int, _POOL] = Field(default=256, ge=0, description="calls that may wait for their turn")
    max_sessions: Annotated[int, _POOL] = Field(default=256, ge=0, description="sessions that may be open at once")
    spares: Annotated[int, _POOL] = Field(
        default=2, ge=0, le=64, description="sandboxes kept ready for each kind of call"
    )
    workers: Annotated[int | None, _POOL] = Field(
        default=None, ge=0, le=256, description="processes that share out the calls (by default, as the load needs)"
    )
    cache_dir: Annotated[
        Path, AfterValidator(values.absolute), Scope(Layer.INTERPRETER, is_private=True, is_path=True)
    ] = Field(default_factory=default_cache_dir, description="where images and packages live")
    conda_mirror: Annotated[str | None, Scope(Layer.SESSION, is_private=True)] = Field(
        default=None, repr=False, description="base URL of a mirror that serves the image's channel"
    )

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.min_timeout > self.max_timeout:
            raise ValueError("min_timeout is above max_timeout")
        if self.timeout is not None and not self.min_timeout <= self.timeout <= self.max_timeout:
            raise ValueError(
                f"timeout must be from {self.min_timeout:g} to {self.max_timeout:g} seconds, not "
                f"{self.timeout:g}. An operator can widen that with min_timeout and max_timeout"
            )
        for name, least in _LEAST_SIZES.items():
            size = getattr(self, name)
            if size is not None and not least <= size <= _LARGEST_SIZE:
                raise ValueError(f"{name} must be from {size_text(least)} to 1024 TiB, written like '2GiB'")
        return self

    @property
    def has_network(self) -> bool:
        """Whether a cell can reach anything beyond its own sandbox."""
        return self.allow_internet or bool(self.allow_hosts)

    @property
    def room_for_files(self) -> int:
        """`disk`, unless files could then fill `memory`, and leave none for the cell that would delete them."""
        return min(self.disk, self.memory - min(_MEMORY_BESIDE_FILES, self.memory // 2))

    @property
    def idle_seconds(self) -> float | None:
        """How long an unused session keeps its sandbox. None is for ever."""
        return self.idle_timeout or (IDLE_SECONDS if self.state_dir else None)

    def budget(self, *, session: bool) -> float:
        """The seconds that a cell gets, in a session or as a call."""
        default = _SESSION_SECONDS if session else _CALL_SECONDS
        return self.timeout or min(max(default, self.min_timeout), self.max_timeout)

    def replace(self, changes: Mapping[str, Any]) -> Settings:
        """These settings as one call or session changes them. A value of None changes nothing.

        Raises:
            InputError: A value is bad, or the setting belongs to the interpreter.
        """
        changes = without_none(changes)
        fixed = changes.keys() & names_in(Layer.INTERPRETER)
        if fixed:
            raise InputError(f"{min(fixed)} is a setting of the Interpreter, and not of one call or session.")
        return validated(vars(self) | changes) if changes else self


SCOPES = {
    name: next(item for item in field.metadata if isinstance(item, Scope))
    for name, field in Settings.model_fields.items()
}


@functools.cache
def names_in(layer: Layer) -> tuple[str, ...]:
    return tuple(name for name, scope in SCOPES.items() if scope.layer is layer)


def key_of(settings: Settings, layer: Layer) -> tuple[Hashable, ...]:
    """Equal for two `Settings` that can share what `layer` has made."""
    chosen = (getattr(settings, name) for name in names_in(layer))
    return tuple(tuple(value.items()) if isinstance(value, dict) else value for value in chosen)


def without_none(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def validated(given: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise InputError(f"Bad setting: {explain(error.errors(), SCOPES)}") from None
