"""What a sandbox can see, as data: the arguments of bubblewrap, and the mounts that each sandbox adds."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from kernelexec.guest.constants import SANDBOX_ROOT, SCRATCH
from kernelexec.images.program import (
    LINKS,
    PACKAGES,
    PYTHON_PACKAGES,
    R_PACKAGES,
    SANDBOX_USER,
    TRUSTED_ROOT,
    Program,
    aliases_beside,
)
from kernelexec.sandbox import apparmor

_NAMESPACES = [
    "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--uid", str(SANDBOX_USER), "--gid", str(SANDBOX_USER), "--hostname", "sandbox",
    "--cap-drop", "ALL", "--new-session", "--proc", "/proc", "--dev", "/dev",
    *(word for link, target in LINKS.items() for word in ("--symlink", target, link)),
]  # fmt: skip
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_SANDBOX_LINKS = {
    **LINKS,
    "/var/tmp": "../tmp",
    "/dev/ptmx": "pts/ptmx",
    "/dev/fd": "/proc/self/fd",
    **{f"/dev/{name}": f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))},
}
# The folders of a sandbox's own tmpfs, which guest/sandbox_init.py makes, by where they are shown.
_SCRATCH = {"/work": "work", "/tmp": "tmp", "/home/user": "home/user", "/dev/shm": "shm"}
_MOUNT_POINTS = (*_SCRATCH, "/run", "/proc", "/dev/pts", PYTHON_PACKAGES, R_PACKAGES)
# In the outer sandbox.
_ALL_PACKAGES, _WORKDIR, _READ_ONLY_WORKDIR = "/var/packages", "/var/work", "/var/work-read-only"


def bwrap(root: Path) -> list[str]:
    """The image's bwrap on the image's glibc, so that the host needs neither. AppArmor may need another."""
    allowed = apparmor.installed_program()
    if allowed:
        return [str(allowed)]
    if root.with_name(TRUSTED_ROOT).exists():
        root = root.with_name(TRUSTED_ROOT)
    loader = next(root.glob("usr/lib64/ld-linux*"))
    return [str(loader), "--library-path", f"{loader.parent}:{root}/usr/lib", f"{root}/usr/bin/bwrap"]


def _each(option: str, sources_by_target: Mapping[str, object]) -> list[str]:
    return [word for target, source in sources_by_target.items() for word in (option, str(source), target)]


def outer(image: Mapping[str, Path], packages: Path, mounts: Mapping[str, Path], workdir: Path | None) -> list[str]:
    """Holds the launcher and the templates, which never run users' code. `image` has the image's own folders."""
    return [
        *_NAMESPACES, "--unshare-net", "--as-pid-1",
        *_each("--ro-bind", {**image, _ALL_PACKAGES: packages}),
        *(["--bind", str(workdir), _WORKDIR, "--ro-bind", str(workdir), _READ_ONLY_WORKDIR] if workdir else []),
        "--tmpfs", "/tmp", "--tmpfs", "/home/user",
        "--dir", SCRATCH, "--dir", "/var/empty", "--dir", PACKAGES,
        "--dir", "/work", "--dir", "/run",  # For guest/trial.py to mount over.
        *_sandbox_root({**image, **mounts}),
        "--remount-ro", "/", "--chdir", "/",
    ]  # fmt: skip


def _sandbox_root(shown: Mapping[str, Path]) -> list[str]:
    """All that every sandbox has in common. None of it can be written."""
    links = _SANDBOX_LINKS | aliases_beside(shown)
    return [
        "--tmpfs", SANDBOX_ROOT,
        *_each("--symlink", {SANDBOX_ROOT + link: target for link, target in links.items()}),
        *(word for folder in _MOUNT_POINTS for word in ("--dir", SANDBOX_ROOT + folder)),
        *_each("--dev-bind", {f"{SANDBOX_ROOT}/dev/{name}": f"/dev/{name}" for name in _DEVICES}),
        *_each("--ro-bind", {SANDBOX_ROOT + target: source for target, source in shown.items()}),
        "--remount-ro", SANDBOX_ROOT,
    ]  # fmt: skip


def own_binds(packages: Mapping[str, str], in_workdir: Mapping[str, bool] | None) -> dict[str, str]:
    """What one sandbox adds to that root, in order: paths of the outer sandbox, by where they are shown.

    `packages` are relative to the image's folder for them. With a workdir, `in_workdir` has its inner mounts.
    """
    binds = {target: f"{_ALL_PACKAGES}/{source}" for target, source in packages.items()}
    binds |= {target: f"{SCRATCH}/{name}" for target, name in _SCRATCH.items()}
    if in_workdir is not None:
        binds["/work"] = _WORKDIR
        for name, is_writable in in_workdir.items():
            binds[f"/work/{name}"] = f"{_WORKDIR if is_writable else _READ_ONLY_WORKDIR}/{name}"
    return binds


def one_off(program: Program) -> list[str]:
    return [
        *_NAMESPACES, *([] if program.network else ["--unshare-net"]), "--die-with-parent",
        "--tmpfs", "/tmp", "--dir", "/home/user",
        *_each("--ro-bind", program.read_only_paths),
        *_each("--bind", program.writable),
        "--chdir", "/tmp", *program.command,
    ]  # fmt: skip
