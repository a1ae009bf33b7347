"""A lock: the exact conda packages of a spec on one platform. It names a channel, never a URL."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import TypedDict

from kernelexec.common.reading import read_text
from kernelexec.errors import ImageError, InputError
from kernelexec.images.spec import Spec


class Package(TypedDict):
    name: str
    version: str
    build: str
    subdir: str
    format: str
    size: int
    sha256: str


def conda_platform() -> str:
    machine = platform.machine()
    if machine not in ("x86_64", "aarch64"):
        raise ImageError(f"Images are built for x86_64 and aarch64, and this machine is {machine}.")
    return "linux-64" if machine == "x86_64" else "linux-aarch64"


def lock_path(spec: Spec) -> Path:
    return spec.path.with_name(f"{spec.name}.{conda_platform()}.lock")


def read_lock(spec: Spec) -> list[Package] | None:
    """The locked packages, or None if the spec has no lock for this platform or has changed since."""
    path = lock_path(spec)
    if not path.exists():
        return None
    try:
        lock = json.loads(read_text(path))
        packages: list[Package] = lock["packages"]
        return packages if lock["spec"] in (spec.digest, spec.first_digest) else None
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a lock ({error!r}). Delete it, or lock the spec again.") from None


def write_lock(spec: Spec, packages: list[Package]) -> Path:
    head = {"version": 1, "spec": spec.digest, "channel": spec.channel, "platform": conda_platform()}
    rows = ",\n".join(json.dumps(package) for package in packages)  # One a line, for readable diffs.
    path = lock_path(spec)
    path.write_text(f'{json.dumps(head)[:-1]}, "packages": [\n{rows}\n]}}\n')
    return path
