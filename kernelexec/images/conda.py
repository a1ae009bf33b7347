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
from pathlib import Path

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


def _channel(spec: Spec, mirror: str | None) -> rattler.Channel:
    return rattler.Channel(f"{mirror.rstrip('/')}/{spec.channel}" if mirror else spec.channel)


async def solve(spec: Spec, mirror: str | None, *, keep_base: bool = True) -> list[Package]:
    """Solve `spec`, keeping the versions locked for its base unless they are in the way."""
    wanted = [*spec.conda, f"sysroot_{conda_platform()} {_GLIBC}.*"]
    base = (read_lock(spec.base) if spec.base and keep_base else None) or []
    try:
        records = await rattler.solve(
            [_channel(spec, mirror)],
            wanted,
            constraints=[f"{package['name']} =={package['version']}" for package in base],
            # The image brings its own glibc, so the host's does not count.
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                )
                for name, version in (("__glibc", _GLIBC), ("__linux", "5.14"), ("__unix", "0"))
            ],
        )
    except Exception as error:  # Rattler's exceptions share no base class.
        if base and isinstance(error, SolverError):
            return await solve(spec, mirror, keep_base=False)
        raise ImageError(f"Cannot solve {spec.path}: {error}") from None
    return [
        Package(
            name=record.name.normalized,
            version=str(record.version),
            build=str(record.build),
            subdir=record.subdir,
            format="conda" if record.file_name.endswith(".conda") else "tar.bz2",
            size=record.size or 0,
            sha256=(record.sha256 or b"").hex(),
        )
        for record in _needed(records, wanted)
    ]


def _needed(records: list[rattler.RepoDataRecord], wanted: list[str]) -> list[rattler.RepoDataRecord]:
    by_name = {record.name.normalized: record for record in records}
    needed: set[str] = set()
    queue = list(wanted)
    while queue:
        name = package_name(queue.pop())
        if name in by_name and name not in needed:
            needed.add(name)
            queue += [need for need in by_name[name].depends if name != "r-base" or not _COMPILERS.match(need)]
    return [by_name[name] for name in sorted(needed)]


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


async def install(spec: Spec, prefix: Path, cache: Path, mirror: str | None) -> list[Package]:
    packages = read_lock(spec) or await solve(spec, mirror)
    channel_url = _channel(spec, mirror).base_url.rstrip("/")
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        await rattler.install(
            [_record(package, channel_url) for package in packages],
            prefix,
            cache_dir=cache,
            alternative_target_prefix="/usr",
            execute_link_scripts=False,  # They would run outside any sandbox.
            show_progress=False,
            reporter=_Reporter(progress, "Fetching packages", packages),  # type: ignore[arg-type]
        )
    return packages


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = json.load(sys.stdin)
    try:
        work = install(load_spec(job["spec"]), Path(job["prefix"]), Path(job["cache"]), job["mirror"])
        print(json.dumps({"packages": asyncio.run(work)}), flush=True)
    except Exception as error:
        print(json.dumps({"error": str(error)}), flush=True)
    os._exit(0)  # Rattler's threads may still call back, which a closing interpreter does not survive.


if __name__ == "__main__":
    _main()
