"""Extra pip packages: resolved and installed by uv in a sandbox, and cached by content."""

from __future__ import annotations

import hashlib
import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelexec.config.packages import R_PREFIX
from kernelexec.errors import PackageError
from kernelexec.images.index import readable_output, with_index
from kernelexec.images.program import GUEST_TARGET, PACKAGES, Program, Runner, guest_command
from kernelexec.images.staging import make_once
from kernelexec.images.store import Image

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackageSet:
    folder: Path
    pins: tuple[str, ...]  # What was installed, as name==version.


def digest_of(entries: tuple[str, ...]) -> str:
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:24]


def open_packages(image: Image, requirements: tuple[str, ...], run: Runner) -> PackageSet:
    """The installed set for `requirements`. Lists that resolve alike share one."""
    if any(requirement.startswith(R_PREFIX) for requirement in requirements):
        raise PackageError("packages= is for Python. Name R packages in r_packages=.")
    cache = image.folder / "packages"
    resolution = cache / f"list-{digest_of(requirements)}"
    try:
        make_once(resolution, lambda draft, _: _run_uv(image, run, "resolve", requirements, draft))
        pins = tuple((resolution / "pins.txt").read_text().split())
        folder = cache / f"set-{digest_of(pins)}"
        make_once(folder, lambda draft, _: _run_uv(image, run, "install", pins, draft))
    except OSError as error:
        raise PackageError(f"Cannot store packages in {cache}: {error}.") from None
    return PackageSet(folder, pins)


def _run_uv(image: Image, run: Runner, step: str, requirements: tuple[str, ...], target: Path) -> None:
    if not requirements:
        return
    _log.info("Running uv to %s %d packages for the image %s", step, len(requirements), image.id)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        command = [*guest_command("install_packages"), step, *requirements]
        writable = {PACKAGES: target, "/work": Path(scratch)}
        exit_code, output = run(with_index(Program(image.root, command, {GUEST_TARGET: image.guest}, writable)))
    if exit_code:
        raise PackageError(
            f"Cannot install {', '.join(requirements)}:\n{readable_output(output)}\n"
            "Only wheels are installed; source builds belong in an image spec. R packages go in r_packages=."
        )
