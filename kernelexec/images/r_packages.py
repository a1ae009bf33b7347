"""Extra R packages: what conda-forge needs for them beyond the image, in a folder that only a sandbox sees."""

from __future__ import annotations

import fcntl
import json
import logging
import os
from pathlib import Path

from kernelexec.config.packages import R_PREFIX
from kernelexec.errors import ImageError, PackageError
from kernelexec.images.build import run_installer
from kernelexec.images.packages import PackageSet, digest_of
from kernelexec.images.program import R_PACKAGES
from kernelexec.images.staging import locked, make_once
from kernelexec.images.store import Image

_log = logging.getLogger(__name__)


def open_r_packages(image: Image, requirements: tuple[str, ...], cache: Path, mirror: str | None) -> PackageSet:
    """The installed set for `requirements`. The image's own packages keep their versions."""
    if "r-base" not in image.packages:
        raise PackageError(f"The image {image.id} has no R. Use image='standard'.")
    source = {"channel": image.spec.channel, "mirror": mirror}

    def solve(draft: Path, lock: int) -> None:
        wanted = [R_PREFIX + requirement for requirement in requirements]
        solved = run_installer({**source, "wanted": wanted, "present": image.packages}, lock)
        (draft / "lock.json").write_text(json.dumps(solved))

    def install(draft: Path, lock: int) -> None:
        _log.info("Installing %d conda packages for the image %s", len(packages), image.id)
        places = {"prefix": str(draft), "shown_at": R_PACKAGES, "cache": str(cache / "conda")}
        if packages:
            with locked(cache / "images.lock", fcntl.LOCK_SH):  # Which keeps `prune` from the downloads.
                run_installer({**source, **places, "packages": packages}, lock)
            _link_libraries(image, draft)

    try:
        resolution = image.folder / "packages" / f"r-list-{digest_of(requirements)}"
        make_once(resolution, solve)
        packages = json.loads((resolution / "lock.json").read_text())
        folder = resolution.with_name(f"r-set-{digest_of(tuple(package['sha256'] for package in packages))}")
        make_once(folder, install)
    except OSError as error:
        raise PackageError(f"Cannot store packages in {image.folder}: {error}.") from None
    except ImageError as error:
        raise PackageError(
            f"Cannot install the R packages {', '.join(requirements)}:\n{error}\n"
            "Only what conda-forge has built for the image's R can be added."
        ) from None
    own = [package for package in packages if package["name"].startswith(R_PREFIX)]
    return PackageSet(folder, tuple(f"{entry['name'].removeprefix(R_PREFIX)}=={entry['version']}" for entry in own))


def _link_libraries(image: Image, prefix: Path) -> None:
    """Conda's programs look for libraries only in their own prefix."""
    folder = prefix / "lib"
    if folder.is_symlink():
        raise PackageError("A package has made `lib` a link, which is not followed.")
    folder.mkdir(exist_ok=True)
    for library in image.root.glob("usr/lib/*.so*"):
        if not os.path.lexists(folder / library.name):
            (folder / library.name).symlink_to(f"/usr/lib/{library.name}")
