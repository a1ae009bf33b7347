"""What a sandbox can see, as data: the arguments of bubblewrap."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from kernelexec.images.program import GUEST_TARGET, LINKS, PACKAGES, SANDBOX_USER, TRUSTED_ROOT, Program
from kernelexec.sandbox import apparmor

_NAMESPACES = [
    "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--uid", str(SANDBOX_USER), "--gid", str(SANDBOX_USER), "--hostname", "sandbox",
    "--cap-drop", "ALL", "--new-session", "--proc", "/proc", "--dev", "/dev",
    *(word for link, target in LINKS.items() for word in ("--symlink", target, link)),
]  # fmt: skip
# Pid 1 answers once it is up, kills the rest at each line from the host, and ends the sandbox when the
# host hangs up. As a shell, it also reaps orphans. A kill takes time, so it is repeated until it finds no
# process, for up to two seconds. The host sends nothing meanwhile, so the inner `read` only sleeps.
_KILL_ALL = "for ((n = 0; n < 2000; n++)); do kill -9 -1 2>/dev/null || break; read -rt 0.001 _; done"
_INIT = f"trap '' HUP INT QUIT TERM; echo; while read -r _; do {_KILL_ALL}; echo; done"
# The folders of a sandbox's own tmpfs, which guest/launcher.py makes, by where they are shown.
_SCRATCH = {"/work": "work", "/tmp": "tmp", "/home/user": "home/user", "/dev/shm": "shm", "/run": "run"}
_WORKDIR = "/var/work"  # In the outer sandbox.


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


def outer(shown: Mapping[str, Path], workdir: Path | None) -> list[str]:
    """Holds the launcher and the templates, which never run users' code."""
    return [
        *_NAMESPACES, "--unshare-net", "--as-pid-1",
        *_each("--ro-bind", shown),
        *_each("--bind", {_WORKDIR: workdir} if workdir else {}),
        "--tmpfs", "/tmp", "--tmpfs", "/home/user",
        "--dir", "/var/scratch", "--dir", "/var/empty", "--dir", PACKAGES,
        "--remount-ro", "/", "--chdir", "/",
    ]  # fmt: skip


def inner(mounts: Mapping[str, Path], packages: Mapping[str, Path], in_workdir: Mapping[str, bool] | None) -> list[str]:
    """One call's or session's sandbox. Its sources are paths of the outer one.

    `packages` are relative to the image's folder for them. With a workdir, `in_workdir` has its inner mounts.
    """
    writable = {target: f"/var/scratch/{name}" for target, name in _SCRATCH.items()}
    if in_workdir is not None:
        writable["/work"] = _WORKDIR
    return [
        *_NAMESPACES, "--unshare-net", "--as-pid-1", "--disable-userns",
        *_each("--ro-bind", {path: path for path in ("/usr", "/etc", GUEST_TARGET, *mounts)}),
        *_each("--ro-bind", {target: f"/var/packages/{source}" for target, source in packages.items()}),
        *_each("--bind", writable),
        *(
            word
            for name, is_writable in (in_workdir or {}).items()
            for word in ("--bind" if is_writable else "--ro-bind", f"{_WORKDIR}/{name}", f"/work/{name}")
        ),
        "--symlink", "../tmp", "/var/tmp",
        "--ro-bind", "/var/empty", "/proc/1",  # Or a cell could write to the memory of pid 1.
        "--setenv", "LD_LIBRARY_PATH", "/usr/lib",  # Its loader would have used /proc/1 to find that.
        "--remount-ro", "/dev", "--remount-ro", "/",
        "/usr/bin/bash", "--norc", "-c", _INIT,
    ]  # fmt: skip


def one_off(program: Program) -> list[str]:
    return [
        *_NAMESPACES, *([] if program.network else ["--unshare-net"]), "--die-with-parent",
        "--tmpfs", "/tmp", "--dir", "/home/user",
        *_each("--ro-bind", program.read_only_paths),
        *_each("--bind", program.writable),
        "--chdir", "/tmp", *program.command,
    ]  # fmt: skip
