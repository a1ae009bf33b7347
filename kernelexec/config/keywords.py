"""The settings as keywords, in the forms that a caller may give, for editors and type checkers.

None always means the default. A test keeps these in step with `Settings`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

StrPath = str | os.PathLike[str]
Size = int | str  # Bytes, or text such as "2GiB".


class SandboxKeywords(TypedDict, total=False):
    """What holds for the whole of a call or session."""

    image: StrPath | None
    runtime: Literal["auto", "bubblewrap", "docker", "podman", "gvisor"] | None
    packages: Sequence[str] | None
    r_packages: Sequence[str] | None
    allow_packages: Sequence[str] | None
    workdir: StrPath | None
    env: Mapping[str, str] | None
    mounts: Mapping[str, StrPath] | None
    allow_internet: bool | None
    allow_hosts: Sequence[str] | None
    memory: Size | None
    disk: Size | None
    cpus: int | None
    processes: int | None
    open_files: int | None
    max_files: int | None
    cgroups: bool | None
    tool_concurrency: int | None
    max_output_chars: int | None
    max_stream_chars: int | None
    max_attachments: int | None
    max_attachment_bytes: Size | None
    max_table_cells: int | None
    max_snapshot_bytes: Size | None
    conda_mirror: str | None


class CallKeywords(SandboxKeywords, total=False):
    """All that a call or session can set."""

    language: str | None
    timeout: float | None


class InterpreterKeywords(CallKeywords, total=False):
    """Every setting."""

    min_timeout: float | None
    max_timeout: float | None
    total_memory: Size | None
    concurrency: int | None
    queue_size: int | None
    max_sessions: int | None
    spares: int | None
    workers: int | None
    cache_dir: StrPath | None
    state_dir: StrPath | None
    idle_timeout: float | None
    keep_for: float | None
    max_parked_bytes: Size | None
