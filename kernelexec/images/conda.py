"""Solving and installing conda packages with rattler.

Builds run this as a program. Rattler's threads then never live in a user's process, Ctrl-C stops
it at once, and its files get the same modes under any umask.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import SolverError
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

from kernelexec.errors import ImageError
from kernelexec.images.lock import Package, conda_platform, read_lock
from kernelexec.images.spec import Spec, load_spec, package_name

_GLIBC = "2.34"
# r-base wants these only to build packages. A spec that names them still gets them.
_COMPILERS = re.compile(r"(gcc|gxx|gfortran)(_impl)?_linux-")


def _channel(name: str, mirror: str | None) -> rattler.Channel:
    return rattler.Channel(f"{mirror.rstrip('/')}/{name}" if mirror else name)


async def solve(spec: Spec, mirror: str | None, *, keep_base: bool = True) -> list[Package]:
    """Solve `spec`, keeping the versions locked for its base unless they are in the way."""
    wanted = [*spec.conda, f"sysroot_{conda_platform()} {_GLIBC}.*"]
    base = (read_lock(spec.base) if spec.base and keep_base else None) or []
    try:
        records = await _solve(
            _channel(spec.channel, mirror), wanted, {entry["name"]: entry["version"] for entry in base}
        )
    except Exception as error:  # Rattler's exceptions share no base class.
        if base and isinstance(error, SolverError):
            return await solve(spec, mirror, keep_base=False)
        raise ImageError(f"Cannot solve {spec.path}: {error}") from None
    return _needed(records, wanted, present=())


async def _solve(channel: rattler.Channel, wanted: list[str], versions: dict[str, str]) -> list[rattler.RepoDataRecord]:
    # The image brings its own glibc, so the host's does not count.
    system = {"__glibc": _GLIBC, "__linux": "5.14", "__unix": "0"}
    return await rattler.solve(
        [channel],
        wanted,
        constraints=[f"{name} =={version}" for name, version in versions.items()],
        virtual_packages=[
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in system.items()
        ],
    )


def _needed(records: list[rattler.RepoDataRecord], wanted: list[str], present: Collection[str]) -> list[Package]:
    by_name = {record.name.normalized: record for record in records if record.name.normalized not in present}
    needed: set[str] = set()
    queue = list(wanted)
    while queue:
        name = package_name(queue.pop())
        if name in by_name and name not in needed:
            needed.add(name)
            queue += [need for need in by_name[name].depends if name != "r-base" or not _COMPILERS.match(need)]
    return [_package(by_name[name]) for name in sorted(needed)]


def _package(record: rattler.RepoDataRecord) -> Package:
    return Package(
        name=record.name.normalized,
        version=str(record.version),
        build=str(record.build),
        subdir=record.subdir,
        format="conda" if record.file_name.endswith(".conda") else "tar.bz2",
        size=record.size or 0,
        sha256=(record.sha256 or b"").hex(),
    )


def _record(package: Package, channel_url: str) -> rattler.RepoDataRecord:
    file = f"{package['name']}-{package['version']}-{package['build']}.{package['format']}"
    record = rattler.PackageRecord(
        package["name"],
        package["version"],
        rattler.BuildString(package["build"]),
        0,
        package["subdir"],
        sha256=bytes.fromhex(package["sha256"]),
        size=package["size"],
    )
    return rattler.RepoDataRecord(record, file, f"{channel_url}/{package['subdir']}/{file}", channel_url)


class _Reporter:
    """Moves the bar by a package's size once it is in the cache. Rattler's other events are ignored."""

    def __init__(self, progress: Progress, label: str, packages: list[Package]) -> None:
        self._progress = progress
        self._packages = packages
        self._task = progress.add_task(label, total=sum(package["size"] for package in packages))

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return next(n for n, package in enumerate(self._packages) if package["name"] == package_name)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._progress.advance(self._task, self._packages[cache_entry]["size"])

    def __getattr__(self, event: str) -> object:
        return lambda *arguments: 0


async def _install(packages: list[Package], channel: rattler.Channel, job: dict[str, Any], *, is_quiet: bool) -> None:
    channel_url = channel.base_url.rstrip("/")
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), disable=is_quiet) as progress:
        await rattler.install(
            [_record(package, channel_url) for package in packages],
            job["prefix"],
            cache_dir=Path(job["cache"]),
            alternative_target_prefix=job.get("shown_at", "/usr"),
            execute_link_scripts=False,  # They would run outside any sandbox.
            show_progress=False,
            reporter=_Reporter(progress, "Fetching packages", packages),  # type: ignore[arg-type]
        )


async def _solve_on_top(channel: rattler.Channel, wanted: list[str], present: dict[str, str]) -> list[Package]:
    """What R packages need beyond the `present` versions of an image."""
    try:
        records = await _solve(channel, wanted, present)
    except SolverError:  # They may bring their own version of a library, as long as R itself does not load it.
        of_r = _needed(await _solve(channel, ["r-base"], present), ["r-base"], present=())
        fixed = {package["name"] for package in of_r} | {name for name in present if name.startswith("r-")}
        records = await _solve(channel, wanted, {name: present[name] for name in fixed & present.keys()})
    same = {record.name.normalized for record in records if present.get(record.name.normalized) == str(record.version)}
    return _needed(records, wanted, same)


async def _do(job: dict[str, Any]) -> list[Package]:
    """A job installs an image's `spec`, or solves what is `wanted` on top of an image, or installs those `packages`."""
    if "spec" in job:
        spec = load_spec(job["spec"])
        packages = read_lock(spec) or await solve(spec, job["mirror"])
        await _install(packages, _channel(spec.channel, job["mirror"]), job, is_quiet=False)
        return packages
    channel = _channel(job["channel"], job["mirror"])
    if "wanted" in job:
        return await _solve_on_top(channel, job["wanted"], job["present"])
    await _install(job["packages"], channel, job, is_quiet=True)
    return list(job["packages"])


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = json.load(sys.stdin)
    try:
        print(json.dumps({"packages": asyncio.run(_do(job))}), flush=True)
    except Exception as error:
        lines = dict.fromkeys(str(error).splitlines())  # The solver repeats itself for each build.
        print(json.dumps({"error": "\n".join(lines)}), flush=True)
    os._exit(0)  # Rattler's threads may still call back, which a closing interpreter does not survive.


if __name__ == "__main__":
    _main()
