"""The bodies of E2B's control routes, and what is stored of a sandbox."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel

from kernelexec.server.records import Record

HOME = "/home/user"
DEFAULT_LIFETIME = 300
Lifetime = Annotated[int, Field(ge=0, le=24 * 3600)]  # In seconds.
_Text = Annotated[str, StringConstraints(max_length=4096)]


class CamelBody(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Network(CamelBody):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    rules: Any = None
    egress_proxy: Any = None


class AutoResume(CamelBody):
    enabled: bool = False


class NewSandbox(CamelBody):
    template_id: _Text = Field(default="base", alias="templateID")
    timeout: Lifetime | None = None
    env_vars: dict[str, str] | None = None
    metadata: dict[_Text, _Text] | None = Field(default=None, max_length=64)
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    allow_internet_access: bool | None = None
    network: Network | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    paused_retention_seconds: int | None = Field(default=None, ge=0)
    volume_mounts: Any = None
    mcp: Any = None
    iam: Any = None


class Timeout(CamelBody):
    timeout: Lifetime


class Connect(CamelBody):
    timeout: Lifetime | None = None
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")


class Pause(CamelBody):
    memory: bool | None = None


class Fork(CamelBody):
    timeout: Lifetime | None = None
    count: int = Field(default=1, ge=1)


class NewSnapshot(CamelBody):
    name: Annotated[str, StringConstraints(min_length=1, max_length=200)] | None = None
    memory: bool | None = None


class Context(BaseModel):
    language: str
    folder: str = HOME
    is_default: bool = False  # Of its language.
    execution_count: int = 0


class SandboxRecord(Record):
    """Its id is its session's. The times are in seconds since the epoch."""

    template: str
    metadata: dict[str, str]
    cpus: int
    memory: int
    disk: int
    has_network: bool
    contexts: dict[str, Context]
    salt: str  # Of its tokens.
    started_at: float
    ends_at: float  # It is then killed, or paused.
    lifetime: int
    paused_at: float | None = None
    paused_retention: int | None = None
    pauses_at_end: bool = False
    pause_keeps_memory: bool = True
    resumes_on_use: bool = False
    idempotency_key: str | None = None


class SnapshotRecord(Record):
    sandbox_id: str
    name: str | None
    contexts: dict[str, Context]
    keeps_memory: bool
    size: int
    created_at: float
    used_at: float
