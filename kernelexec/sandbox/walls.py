"""What a sandbox can see, as data: the arguments of bubblewrap, and the environment inside."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ..images.program import ENVIRONMENT, GUEST_TARGET, LINKS, SANDBOX_USER, Program
from .runtime import Limits

_NAMESPACES = [
    "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--uid", str(SANDBOX_USER), "--gid", str(SANDBOX_USER), "--hostname", "sandbox",
    "--cap-drop", "ALL", "--new-session", "--proc", "/proc", "--dev", "/dev",
    *(word for link, target in LINKS.items() for word in ("--symlink", target, link)),
]  # fmt: skip
# Pid 1 answers once it is up, kills the rest at each line from the host, and ends the sandbox when the
# host hangs up. As a shell, it also reaps orphans.
_INIT = "trap '' HUP INT QUIT TERM; echo; while read -r _; do kill -9 -1 2>/dev/null; echo; done"
# /run has the kernels' own files, so it is apart from the disk: a full disk must not stop the next cell.
RUN_OPTIONS = "size=128m,nr_inodes=50000,mode=755"


def bwrap(root: Path) -> list[str]:
    """The image's bwrap on the image's glibc, so that the host needs neither."""
    loader = next(root.glob("usr/lib64/ld-linux*"))
    return [str(loader), "--library-path", f"{loader.parent}:{root}/usr/lib", f"{root}/usr/bin/bwrap"]


def _each(option: str, pairs: Mapping[str, object]) -> list[str]:
    return [word for target, source in pairs.items() for word in (option, str(source), target)]


def scratch_options(limits: Limits) -> str:
    return f"size={limits.disk},nr_inodes={limits.max_files + 16},mode=755"


def outer(shown: Mapping[str, Path]) -> list[str]:
    """Holds the launcher and the templates, which never run users' code."""
    return [
        *_NAMESPACES, "--unshare-net", "--as-pid-1",
        *_each("--ro-bind", shown),
        "--tmpfs", "/tmp", "--tmpfs", "/home/user",
        "--dir", "/var/scratch", "--dir", "/var/empty", "--dir", "/opt/packages",
        "--remount-ro", "/", "--chdir", "/",
    ]  # fmt: skip


def inner(mounts: Mapping[str, Path], packages: Path | None) -> list[str]:
    """One call's or session's sandbox. Its sources are paths of the outer one."""
    writable = {"/work": "work", "/tmp": "tmp", "/home/user": "home/user", "/dev/shm": "shm", "/run": "run"}
    return [
        *_NAMESPACES, "--unshare-net", "--as-pid-1", "--disable-userns",
        *_each("--ro-bind", {path: path for path in ("/usr", "/etc", GUEST_TARGET, *mounts)}),
        *(["--ro-bind", f"/var/packages/{packages.name}"] if packages else ["--dir"]), "/opt/packages",
        *_each("--bind", {target: f"/var/scratch/{name}" for target, name in writable.items()}),
        "--symlink", "../tmp", "/var/tmp",
        "--ro-bind", "/var/empty", "/proc/1",  # Or a cell could write to the memory of pid 1.
        "--setenv", "LD_LIBRARY_PATH", "/usr/lib",  # Its loader would have used /proc/1 to find that.
        "--remount-ro", "/dev", "--remount-ro", "/",
        "/usr/bin/bash", "--norc", "-c", _INIT,
    ]  # fmt: skip


def one_off(program: Program) -> list[str]:
    readable = {"/usr": program.root / "usr", "/etc": program.root / "etc", **program.readable}
    return [
        *_NAMESPACES, *([] if program.network else ["--unshare-net"]), "--die-with-parent",
        "--tmpfs", "/tmp", "--dir", "/home/user",
        *_each("--ro-bind", {target: source for target, source in readable.items() if target not in program.writable}),
        *_each("--bind", program.writable),
        "--chdir", "/tmp", *program.command,
    ]  # fmt: skip


def environment(cpus: int) -> dict[str, str]:
    """All the variables that a kernel starts with. None comes from the host."""
    pools = (
        "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_MAX_THREADS", "POLARS_MAX_THREADS",
        "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "PYTHON_CPU_COUNT", "R_DATATABLE_NUM_THREADS",
    )  # fmt: skip
    return {
        **ENVIRONMENT,
        **dict.fromkeys(pools, str(cpus)),
        "PATH": "/run/bin:/home/user/.local/bin:/opt/packages/bin:/usr/bin",
        "PWD": "/work",
        "TZ": "UTC",
        "TERM": "dumb",
        "PAGER": "cat",
        "GIT_PAGER": "cat",
        "MPLBACKEND": "agg",
        "IPYTHONDIR": "/home/user/.cache",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_RETRIES": "1",
        # These two libraries would start a thread in the template.
        "CLI_NO_THREAD": "1",
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
    }
