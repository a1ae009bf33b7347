"""Extra pip packages: resolved and installed by uv in a sandbox, and cached by content."""

from __future__ import annotations

import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..errors import PackageError
from .index import with_index, without_credentials
from .program import GUEST_TARGET, Program, Runner, guest_command
from .spec import R_PACKAGE_ADVICE
from .store import Image, open_to_all, staged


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
    resolution = image.folder / "packages" / f"list-{_digest(requirements)}"
    try:
        with staged(resolution) as (draft, _):
            if draft:
                _uv(image, run, "resolve", requirements, draft)
        pins = tuple((resolution / "pins.txt").read_text().split())
        folder = resolution.with_name(f"set-{_digest(pins)}")
        with staged(folder) as (draft, _):
            if draft and pins:
                _uv(image, run, "install", pins, draft)
                open_to_all(draft)
    except OSError as error:
        raise PackageError(f"Cannot store packages in {resolution.parent}: {error}.") from None
    return PackageSet(folder, pins)


def _uv(image: Image, run: Runner, step: str, requirements: tuple[str, ...], target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        command = [*guest_command("install_packages"), step, *requirements]
        writable = {"/opt/packages": target, "/work": Path(scratch)}
        code, output = run(with_index(Program(image.root, command, {GUEST_TARGET: image.guest}, writable)))
    if code:
        raise PackageError(
            f"Cannot install {', '.join(requirements)}:\n{without_credentials(output[-4000:]).rstrip()}\n"
            f"Only wheels are installed; source builds belong in an image spec. {R_PACKAGE_ADVICE}"
        )
