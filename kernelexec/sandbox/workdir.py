"""Keeps a cell in a host folder from changing what kernelexec itself runs on the host."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from kernelexec.config import Settings
from kernelexec.errors import InputError
from kernelexec.images.lock import lock_path
from kernelexec.images.program import GUEST_SOURCE
from kernelexec.images.spec import Spec, load_spec


def inner_mounts(settings: Settings) -> dict[str, bool]:
    """The paths in the workdir to mount on themselves, outermost first, and whether each stays writable.

    A mount point cannot be renamed. So the folders on the way to a protected path are mounted too.
    """
    workdir = settings.workdir
    if workdir is None:
        return {}
    if workdir.is_relative_to(settings.cache_dir.resolve()):
        raise InputError(f"workdir cannot be in cache_dir, {settings.cache_dir}: the host runs programs from there.")
    inside = {path for path in map(Path.resolve, _trusted_paths(settings)) if path.is_relative_to(workdir)}
    mounts: dict[str, bool] = {}
    for path in sorted(inside):
        if path == workdir:
            raise InputError(f"workdir cannot be {workdir}: kernelexec itself runs from there.")
        if any(parent in inside for parent in path.parents):
            continue
        if not path.exists():
            raise InputError(f"A cell could write {path}, as it is in the workdir. Run `kernelexec image build` first.")
        relative = path.relative_to(workdir)
        mounts |= {str(parent): True for parent in reversed(relative.parents[:-1])}
        mounts[str(relative)] = False
    return mounts


def _trusted_paths(settings: Settings) -> Iterator[Path]:
    yield from (settings.cache_dir, GUEST_SOURCE.parent, Path(sys.prefix), Path(sys.base_prefix))
    spec: Spec | None = load_spec(settings.image)
    if spec and not spec.is_built_in:
        yield lock_path(spec)
    while spec:
        yield spec.path.parent if spec.is_built_in else spec.path
        spec = spec.base
