"""Extra pip packages: resolved and installed by uv in a sandbox, and cached by content."""

from __future__ import annotations

import hashlib
import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelexec.errors import PackageError
from kernelexec.images.index import readable_output, with_index
from kernelexec.images.program import GUEST_TARGET, Program, Runner, guest_command
from kernelexec.images.spec import R_PACKAGE_ADVICE
from kernelexec.images.staging import make_once
from kernelexec.images.store import Image

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackageSet:
    folder: Path
    pins: tuple[str, ...]  # What was installed, as name==version.


def _digest(entries: tuple[str, ...]) -> str:
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:24]


def open_packages(image: Image, requirements: tuple[str, ...], run: Runner) -> PackageSet:
    """The installed set for `requirements`. Lists that resolve alike share one."""
    if any(requirement.startswith("r-") for requirement in requirements):
        raise PackageError(R_PACKAGE_ADVICE)
    cache = image.folder / "packages"
    resolution = cache / f"list-{_digest(requirements)}"
    try:
        make_once(resolution, lambda draft, _: _run_uv(image, run, "resolve", requirements, draft))
        pins = tuple((resolution / "pins.txt").read_text().split())
        folder = cache / f"set-{_digest(pins)}"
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
        writable = {"/opt/packages": target, "/work": Path(scratch)}
        exit_code, output = run(with_index(Program(image.root, command, {GUEST_TARGET: image.guest}, writable)))
    if exit_code:
        raise PackageError(
            f"Cannot install {', '.join(requirements)}:\n{readable_output(output)}\n"
            f"Only wheels are installed; source builds belong in an image spec. {R_PACKAGE_ADVICE}"
        )
