"""The built images in the cache folder. An image appears there whole, by a rename, or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..errors import ImageError
from . import rootfs
from .lock import conda_platform, read_lock
from .program import GUEST_SOURCE, GUEST_TARGET, Program, Runner, guest_command
from .spec import Spec

# Raise this when the same lock must give a different root file system.
_RECIPE = 2


@dataclass(frozen=True)
class Image:
    folder: Path
    packages: dict[str, str]  # Conda packages and their versions.
    guest: Path
    # A shared lock, which keeps `prune` away while the image is in use.
    in_use: IO[bytes] = field(repr=False, compare=False)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def root(self) -> Path:
        return self.folder / "root"


def image_id(spec: Spec) -> str:
    content = json.dumps([_RECIPE, conda_platform(), read_lock(spec) or [spec.channel, spec.conda], spec.pip])
    return f"{spec.name}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def open_image(spec: Spec, cache: Path, mirror: str | None, run: Runner) -> Image:
    """The image of `spec`, built first if need be."""
    folder = cache / "images" / image_id(spec)
    try:
        make_folder(folder.parent)
        with locked(cache / "images.lock", fcntl.LOCK_SH):
            if not folder.exists():
                with staged(folder) as (draft, lock):
                    if draft:
                        _build(spec, draft, cache, mirror, run, lock)
            guest = _compiled_guest(folder, run)
            in_use = (folder / "image.json").open("rb")
            fcntl.flock(in_use, fcntl.LOCK_SH)
    except OSError as error:
        raise ImageError(
            f"Cannot build the image '{spec.name}' in {cache}: {error}. Make room there, or set cache_dir."
        ) from None
    return Image(folder, json.load(in_use)["packages"], guest, in_use)


def make_folder(folder: Path) -> None:
    """Make a folder that the sandbox's user can enter, whatever the umask."""
    for path in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def open_to_all(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink() and (mode := path.stat().st_mode) & 0o044 != 0o044:
            path.chmod(mode | 0o044 | (0o011 if mode & 0o100 else 0))


@contextlib.contextmanager
def locked(path: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[tuple[Path | None, int]]:
    """Yield a draft that becomes `folder` on success, or None if another process has made it."""
    draft = folder.with_name(f".{folder.name}.draft")
    with locked(folder.with_name(f".{folder.name}.lock"), fcntl.LOCK_EX) as lock:
        if folder.exists():
            yield None, lock
            return
        shutil.rmtree(draft, ignore_errors=True)
        try:
            make_folder(draft)
            yield draft, lock
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _build(spec: Spec, draft: Path, cache: Path, mirror: str | None, run: Runner, lock: int) -> None:
    from .index import with_index, without_credentials

    print(f"Building the sandbox image '{spec.name}' in {cache}. This happens once.", file=sys.stderr)
    root = draft / "root"
    job = {
        "spec": str(spec.path),
        "prefix": str(root / "usr"),
        "cache": str(cache / "conda"),
        "mirror": mirror,
    }
    # The installer holds the lock too, in case it outlives this process.
    installer = subprocess.run(
        [sys.executable, "-m", "kernelexec.images.conda"],
        input=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        cwd=GUEST_SOURCE.parent.parent,
        pass_fds=[lock],
        umask=0o022,
    )
    report = json.loads(installer.stdout or f'{{"error": "the installer ended with {installer.returncode}"}}')
    if "error" in report:
        raise ImageError(f"Cannot build the image '{spec.name}': {without_credentials(report['error'])}")
    rootfs.complete(root)

    writable = {"/usr": root / "usr"}
    steps = {
        "Compiling and indexing fonts": Program(
            root, guest_command("finish_image", "-B"), {GUEST_TARGET: GUEST_SOURCE}, writable
        )
    }
    if spec.pip:
        command = ["uv", "pip", "install", "--system", "--no-cache", "--link-mode=copy", "--", *spec.pip]
        steps = {"Installing pip packages": with_index(Program(root, command, writable=writable)), **steps}
    for label, program in steps.items():
        print(f"{label}...", file=sys.stderr)
        code, output = run(program)
        if code:
            raise ImageError(f"Cannot build the image '{spec.name}':\n{without_credentials(output[-4000:])}")
    open_to_all(root)
    make_folder(draft / "packages")
    packages = {package["name"]: package["version"] for package in report["packages"]}
    (draft / "image.json").write_text(json.dumps({"spec": str(spec.path), "packages": packages}))


def _compiled_guest(folder: Path, run: Runner) -> Path:
    """A copy of guest/ that the sandbox's user can read, with bytecode for the image's Python."""
    sources = sorted(path for path in GUEST_SOURCE.rglob("*.*") if path.suffix in (".py", ".R", ".sh"))
    guest = folder / f"guest-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}"
    if not guest.exists():
        with staged(guest) as (draft, _):
            if draft:
                shutil.copytree(GUEST_SOURCE, draft, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
                command = ["python", "-m", "compileall", "-q", GUEST_TARGET]
                code, output = run(Program(folder / "root", command, writable={GUEST_TARGET: draft}))
                if code:
                    raise ImageError(f"Cannot prepare the image {folder.name}:\n{output[-4000:]}")
                open_to_all(draft)
    return guest


def built_images(cache: Path) -> dict[Path, Path]:
    """Each built image's folder, with the spec that it came from."""
    files = sorted(cache.glob("images/[!.]*/image.json"))
    return {file.parent: Path(json.loads(file.read_text())["spec"]) for file in files}


def prune(cache: Path, keep: set[str]) -> list[str]:
    """Remove drafts, downloads, extra packages and the images not in `keep`, but nothing in use."""
    removed: list[str] = []
    if not cache.exists():
        return removed
    with locked(cache / "images.lock", fcntl.LOCK_EX):
        for folder in built_images(cache):
            with (
                contextlib.suppress(BlockingIOError),
                locked(folder / "image.json", fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                if folder.name in keep:  # These are made again when they are wanted.
                    doomed = [*folder.glob("guest-*"), *folder.glob("packages/[!.]*")]
                else:
                    doomed, removed = [folder], [*removed, folder.name]
                for path in doomed:  # A rename first, so that nothing half removed is ever used.
                    path.rename(folder.with_name(f".{secrets.token_hex(8)}.old"))
        for leftover in (*cache.glob("images/.*"), *cache.glob("conda")):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    return removed
