"""A program to run once inside an image, which is how images and packages are put together."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

SANDBOX_USER = 1000
GUEST_SOURCE = Path(__file__).parent.parent / "guest"
GUEST_TARGET = "/opt/kernelexec/kernelexec_guest"
PACKAGES = "/opt/packages"
PYTHON_PACKAGES, R_PACKAGES = f"{PACKAGES}/python", f"{PACKAGES}/r"
# Beside an image's root. If it is there, the host takes bubblewrap and its loader from it instead.
TRUSTED_ROOT = "trusted"
# The links at the top of every root file system.
LINKS = {
    "/bin": "usr/bin",
    "/sbin": "usr/bin",
    "/lib": "usr/lib",
    "/lib64": "usr/lib64",
    "/mnt/data": "../work",
}
# Folders that programs written for other sandboxes expect to write to.
_ALIASES = {"/workspace": "work", "/root": "home/user"}
ENVIRONMENT = {
    "PATH": "/usr/bin",
    "HOME": "/home/user",
    "LANG": "C.UTF-8",
    "USER": "user",
    "SHELL": "/bin/bash",
}


@functools.cache
def guest_name() -> str:
    """Of the folder beside an image's root that has this version of guest/."""
    sources = sorted(path for path in GUEST_SOURCE.rglob("*.*") if path.suffix in (".py", ".R", ".sh"))
    return f"guest-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}"


def guest_command(module: str, *options: str) -> list[str]:
    """The command line that runs `main()` of a module of guest/."""
    prepare = "import sys; sys.path[0] = '/opt/kernelexec'; from kernelexec_guest import bundle; bundle.start()"
    return ["/usr/bin/python", *options, "-c", f"{prepare}; from kernelexec_guest.{module} import main; main()"]


@dataclass(frozen=True)
class Program:
    root: Path
    command: Sequence[str]
    # Host paths, by their path inside.
    readable: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: bool = False

    @property
    def read_only_paths(self) -> dict[str, Path]:
        """With the image's own folders, unless they are to be written."""
        paths = {"/usr": self.root / "usr", "/etc": self.root / "etc", **self.readable}
        return {target: source for target, source in paths.items() if target not in self.writable}


# Runs a program in a sandbox, and returns its exit code with all that it wrote.
Runner = Callable[[Program], tuple[int, str]]


def aliases_beside(mounts: Iterable[str]) -> dict[str, str]:
    """Links for a sandbox's root, less those in whose place a host folder is shown."""
    taken = {f"/{target.split('/')[1]}" for target in mounts}
    return {link: target for link, target in _ALIASES.items() if link not in taken}
