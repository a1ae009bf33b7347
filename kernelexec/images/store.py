"""The built images in the cache folder."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import json
import logging
import os
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from kernelexec.common.telemetry import span
from kernelexec.errors import ImageError
from kernelexec.images.build import build_image, compile_guest
from kernelexec.images.lock import conda_platform, read_lock
from kernelexec.images.program import TRUSTED_ROOT, Runner, guest_name
from kernelexec.images.record import ImageRecord, locked_versions
from kernelexec.images.spec import Spec, load_spec
from kernelexec.images.staging import link_tree, locked, make_folder, make_once

_log = logging.getLogger(__name__)
_RECIPE = 4  # Raise this when the same lock must give a different root file system.
_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class Image:
    folder: Path
    spec: Spec
    record: ImageRecord = field(repr=False)
    guest: Path  # A copy of guest/ that the sandbox's user can read.
    in_use: IO[bytes] = field(repr=False, compare=False)  # A shared lock, which keeps `prune` away.

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """Conda packages and their versions."""
        return locked_versions(self.record)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def root(self) -> Path:
        return self.folder / "root"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def image_id(spec: Spec) -> str:
    conda_packages: object = read_lock(spec) or (spec.channel, spec.conda)
    contents = json.dumps([_RECIPE, conda_platform(), conda_packages, spec.pip, spec.is_trusted, *spec.optional_pip])
    return f"{spec.name}-{_digest(contents.encode())}"


def open_image(spec: Spec, cache: Path, mirror: str | None, run: Runner) -> Image:
    """The image of `spec`, built first if need be."""
    folder = cache / "images" / image_id(spec)
    guest = folder / guest_name()

    def build(draft: Path, lock: int) -> None:
        _log.info("Building the image %s", folder.name)
        with span("image.build", image=folder.name):
            if not spec.is_trusted:
                trusted = open_image(load_spec("slim"), cache, mirror, run)
                with trusted.in_use:
                    link_tree(trusted.root, draft / TRUSTED_ROOT)
            build_image(spec, draft, cache, mirror, run, lock)

    try:
        make_folder(folder.parent)
        if os.statvfs(folder.parent).f_flag & os.ST_NOEXEC:
            raise ImageError(
                f"Cannot use the image '{spec.name}': {cache} is on a file system that is mounted noexec, so its "
                "programs cannot run. Set cache_dir or KERNELEXEC_CACHE_DIR to a folder on another."
            )
        with locked(cache / "images.lock", fcntl.LOCK_SH):
            make_once(folder, build)
            make_once(guest, lambda draft, _: compile_guest(folder / "root", draft, run))
            in_use = (folder / "image.json").open("rb")
            fcntl.flock(in_use, fcntl.LOCK_SH)
    except OSError as error:
        raise ImageError(
            f"Cannot build the image '{spec.name}' in {cache}: {error}. Make room there, or set cache_dir."
        ) from None
    return Image(folder, spec, json.load(in_use)["record"], guest, in_use)


def built_images(cache: Path) -> dict[Path, Path]:
    """Each built image's folder, with the spec that it came from."""
    files = sorted(cache.glob("images/[!.]*/image.json"))
    return {file.parent: Path(json.loads(file.read_text())["spec"]) for file in files}


def prune(cache: Path, keep: set[str]) -> list[str]:
    """Remove drafts, downloads, extra packages and the images not in `keep`, but nothing in use.

    Returns the ids of the images that were removed.
    """
    if not cache.exists():
        return []
    with locked(cache / "images.lock", fcntl.LOCK_EX):
        folders = list(built_images(cache))
        for folder in folders:
            _set_aside_unless_in_use(folder, whole=folder.name not in keep)
        for leftover in (*cache.glob("images/.*"), *cache.glob("conda")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        return [folder.name for folder in folders if not folder.exists()]


def _set_aside_unless_in_use(folder: Path, *, whole: bool) -> None:
    """A rename comes before the removal, so that nothing half removed is ever used."""
    made_on_demand = [*folder.glob("guest-*"), *folder.glob("packages/[!.]*")]
    try:
        with locked(folder / "image.json", fcntl.LOCK_EX | fcntl.LOCK_NB):
            for path in [folder] if whole else made_on_demand:
                path.rename(folder.with_name(f".{secrets.token_hex(8)}.old"))
    except BlockingIOError:
        _log.info("The image %s is in use, and is left as it is", folder.name)
