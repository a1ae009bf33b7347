"""The settings: one validated model, read from keywords, `KERNELEXEC_*` and a TOML file."""

from __future__ import annotations

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from .errors import InputError

Language = Literal["python", "r", "bash"]
LANGUAGES: tuple[Language, ...] = get_args(Language)
LANGUAGE_NAMES = {"python": "Python", "r": "R", "bash": "Bash"}
CALL_TIMEOUT = 60.0
SESSION_TIMEOUT = 90.0
MIB = 2**20
ENV_PREFIX = "KERNELEXEC_"

# Settings of the pool itself, which one call cannot change.
POOL_SETTINGS = frozenset(
    {"concurrency", "queue_size", "max_sessions", "spares", "min_timeout", "max_timeout", "cache_dir"}
)
_LANGUAGE_ALIASES = {"py": "python", "python3": "python", "ir": "r", "sh": "bash", "shell": "bash"}
_SANDBOX_FOLDERS = (
    "/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/proc", "/dev", "/sys", "/run", "/tmp", "/var",
    "/work", "/home", "/opt/kernelexec", "/opt/packages", "/mnt/data",
)  # fmt: skip


def language_of(value: Any) -> Any:
    name = _lowered(value)
    return _LANGUAGE_ALIASES.get(name, name) if isinstance(name, str) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _entries(value: Any) -> Any:
    """Accept a list as text too: JSON, or one entry a line with `#` comments."""
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("[") else [value]
    if not isinstance(value, list | tuple | set) or not all(isinstance(entry, str) for entry in value):
        return value
    lines = (line for entry in value for line in entry.removeprefix("\ufeff").splitlines())
    return tuple(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def _mapping(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {os.fspath(key) if isinstance(key, os.PathLike) else key: item for key, item in value.items()}
    return json.loads(value) if isinstance(value, str) else value


def check_requirements(lines: Iterable[str]) -> tuple[str, ...]:
    """Return the requirements in a canonical form, refusing all but names with versions."""
    checked = set()
    for line in lines:
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            requirement = None
        if not requirement or requirement.url or line.endswith((".whl", ".tar.gz", ".zip")):
            raise ValueError(
                f"{line!r} is not a package name with an optional version, such as 'polars>=1'. "
                "Options, URLs and local paths are refused"
            )
        requirement.name = requirement.name.lower()
        checked.add(str(requirement))
    return tuple(sorted(checked))


def machine_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_cache_dir() -> Path:
    # Root's home is closed to the unprivileged user that its sandboxes run as.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        return Path("/var/cache/kernelexec")
    from platformdirs import user_cache_path

    return user_cache_path("kernelexec")


Entries = Annotated[tuple[str, ...], BeforeValidator(_entries)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    """Everything that can be set. docs/settings.md has the same list as a table."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    language: Annotated[Language, BeforeValidator(language_of)] = Field(
        default="python", description="python, r or bash"
    )
    timeout: Seconds | None = Field(
        default=None, description="a cell's wall time in seconds (60 for a call, 90 in a session)"
    )
    min_timeout: Seconds = Field(default=5, description="the shortest timeout that may be asked for")
    max_timeout: Seconds = Field(default=600, description="the longest timeout that may be asked for")
    image: str = Field(default="standard", description="standard, slim, or the path of an image spec")
    runtime: Annotated[
        Literal["auto", "bubblewrap", "docker", "podman", "gvisor"], BeforeValidator(_lowered)
    ] = Field(default="auto", description="auto, bubblewrap, docker, podman or gvisor")
    packages: Entries = Field(default=(), description="extra pip requirements")
    env: Annotated[dict[str, str], BeforeValidator(_mapping)] = Field(
        default={}, repr=False, description="environment variables of the cell"
    )
    mounts: Annotated[dict[str, Path], BeforeValidator(_mapping)] = Field(
        default={}, description="host folders to show read-only, by their path in the sandbox"
    )
    allow_internet: bool = Field(default=False, description="allow HTTP and HTTPS to public addresses")
    allow_hosts: Entries = Field(default=(), description="allow only these hosts, which may be private")
    memory: ByteSize = Field(default=ByteSize(2048 * MIB), description="memory of a sandbox, files included")
    disk: ByteSize = Field(default=ByteSize(1024 * MIB), description="space for a sandbox's files")
    cpus: int = Field(default_factory=lambda: min(4, machine_cpus()), ge=1, description="CPUs of a sandbox")
    processes: int = Field(default=512, ge=16, le=2**20, description="processes and threads of a sandbox")
    open_files: int = Field(default=1024, ge=256, le=2**20, description="open files of each process")
    max_files: int = Field(default=100_000, ge=64, le=2**24, description="files and folders of a sandbox")
    cgroups: bool = Field(default=True, description="enforce limits with a cgroup where one can be had")
    max_output_chars: int = Field(default=30_000, ge=200, description="size of `output`, for a model")
    max_stream_chars: int = Field(
        default=2_000_000, ge=200, description="size of `stdout`, of `stderr`, and of the text in `outputs`"
    )
    max_attachments: int = Field(default=1000, ge=0, description="attachments of one result")
    max_attachment_bytes: ByteSize = Field(
        default=ByteSize(256 * MIB), description="total size of a result's attachments, and of its displays"
    )
    tool_concurrency: int = Field(default=16, ge=1, le=256, description="tool calls that run side by side")
    concurrency: int | None = Field(
        default=None, ge=1, description="calls that run at once (by default, what fits the machine)"
    )
    queue_size: int = Field(default=256, ge=0, description="calls that may wait for their turn")
    max_sessions: int = Field(default=256, ge=0, description="sessions that may be open at once")
    spares: int = Field(default=2, ge=0, le=64, description="sandboxes kept ready for each kind of call")
    cache_dir: Path = Field(default_factory=_default_cache_dir, description="where images and packages live")
    conda_mirror: str | None = Field(
        default=None, repr=False, description="base URL of a mirror that serves the image's channel"
    )

    @field_validator("image", mode="before")
    @classmethod
    def _image_name(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        name = os.fspath(value)
        return name.lower() if name.lower() in ("standard", "slim") else os.path.abspath(name)

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, value: Path) -> Path:
        return value.expanduser().absolute()

    @field_validator("packages")
    @classmethod
    def _requirements(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return check_requirements(value)

    @field_validator("env")
    @classmethod
    def _variables(cls, value: dict[str, str]) -> dict[str, str]:
        for name, text in value.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not a variable name: use letters, digits and underscores")
            if "\0" in text:
                raise ValueError(f"the value of {name} holds a NUL character")
        if sum(len(name) + len(text.encode()) for name, text in value.items()) > 100_000:
            raise ValueError("the variables are over 100,000 bytes: pass large data with files=")
        return value

    @field_validator("mounts")
    @classmethod
    def _mount_points(cls, value: dict[str, Path]) -> dict[str, Path]:
        mounts: dict[str, Path] = {}
        for target, source in value.items():
            point = PurePosixPath(target)
            if point.root != "/" or ".." in point.parts or "\0" in target:
                raise ValueError(f"{target!r} is not an absolute path in the sandbox, such as '/data'")
            for taken in (*_SANDBOX_FOLDERS, *mounts):
                if point.is_relative_to(taken) or PurePosixPath(taken).is_relative_to(point):
                    raise ValueError(f"{target!r} overlaps {taken}: choose another path, such as '/data'")
            if not source.expanduser().is_dir():
                raise ValueError(f"{source} is not a folder")
            mounts[str(point)] = source.expanduser().resolve()
        return mounts

    @field_validator("allow_hosts")
    @classmethod
    def _host_names(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        hosts = tuple(host.strip().lower().rstrip(".") for entry in value for host in entry.split(","))
        for host in hosts:
            if not re.fullmatch(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:\d{1,5})?", host):
                raise ValueError(f"{host!r} is not like 'example.com', '*.example.com' or 'db.internal:8080'")
        return hosts

    @model_validator(mode="after")
    def _within_ranges(self) -> Self:
        if self.min_timeout > self.max_timeout:
            raise ValueError("min_timeout is above max_timeout")
        if self.timeout is not None and not self.min_timeout <= self.timeout <= self.max_timeout:
            raise ValueError(
                f"timeout must be from {self.min_timeout:g} to {self.max_timeout:g} seconds, not "
                f"{self.timeout:g}. An operator can widen that with min_timeout and max_timeout"
            )
        for name, least in (("memory", 64 * MIB), ("disk", MIB)):
            if not least <= getattr(self, name) <= 2**50:
                raise ValueError(f"{name} must be from {size_text(least)} to 1024 TiB, written like '2GiB'")
        return self

    @property
    def has_network(self) -> bool:
        return self.allow_internet or bool(self.allow_hosts)

    def budget(self, *, session: bool) -> float:
        """The seconds that a cell gets."""
        default = SESSION_TIMEOUT if session else CALL_TIMEOUT
        return self.timeout or min(max(default, self.min_timeout), self.max_timeout)

    def replace(self, changes: Mapping[str, Any]) -> Settings:
        """These settings as one call or session changes them."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if fixed := POOL_SETTINGS.intersection(changes):
            raise InputError(f"{min(fixed)} is a setting of the Interpreter, and not of one call or session.")
        return _validated(vars(self) | changes) if changes else self


def load_settings(config: str | os.PathLike[str] | None = None, **given: Any) -> Settings:
    """Keywords win over `KERNELEXEC_*`, which wins over the file `config` or `KERNELEXEC_CONFIG`."""
    config = config or os.environ.get(ENV_PREFIX + "CONFIG")
    values = _file_settings(Path(config)) if config else {}
    for name in Settings.model_fields:
        if text := os.environ.get(ENV_PREFIX + name.upper(), "").strip():
            values[name] = text
    return _validated(values | {name: value for name, value in given.items() if value is not None})


def _file_settings(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    # Paths in a file are relative to the file, so that it means the same from any folder.
    for name in ("image", "cache_dir"):
        if isinstance(value := values.get(name), str) and value.lower() not in ("standard", "slim"):
            values[name] = path.parent / os.path.expanduser(value)
    if isinstance(mounts := values.get("mounts"), dict):
        values["mounts"] = {at: path.parent / os.path.expanduser(str(to)) for at, to in mounts.items()}
    return values


def read_text(path: Path, limit: int = -1) -> str:
    """A user's text file, whatever its line ends, and with or without a BOM."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path} has the same key twice, in different spellings.")
    return values


def explain(problems: Iterable[Mapping[str, Any]], known: Iterable[str] = ()) -> str:
    """Pydantic's findings as plain sentences. They leave out the values, which may be secret."""
    sentences = []
    for problem in problems:
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden" and (names := sorted(known)):
            close = difflib.get_close_matches(place, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Allowed: {', '.join(names)}."
            sentences.append(f"{place} is not known. {hint}")
        else:
            reason = problem["msg"].removeprefix("Value error, ")
            sentences.append(f"{place}: {reason}." if place else f"{reason}.")
    return " ".join(sentences)


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def _validated(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise InputError(f"Bad setting: {explain(error.errors(), Settings.model_fields)}") from None
