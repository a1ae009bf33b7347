"""System calls that the image's Python does not offer."""

import ctypes
import errno
import os
import signal
import socket
import struct
from collections.abc import Callable, Sequence

libc = ctypes.CDLL(None, use_errno=True)

_PIDFD_OPEN = 434
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8
CAP_SYS_CHROOT, CAP_SYS_ADMIN = 18, 21
_CAPABILITY_HEADER = struct.pack("II", 0x20080522, 0)  # The version, and this process.
_NO_CAPABILITIES = bytes(24)
_NOSUID, _NODEV, _NOEXEC, _RECURSIVE_BIND = 2, 4, 8, 0x5000
_DETACH = 2
_SET_INTERFACE_FLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sh22x", b"lo", 1)
_MFD_CLOEXEC = 1
_SIGCHLD_ONLY = struct.pack("Q120x", 1 << (signal.SIGCHLD - 1))

NEW_MOUNTS, NEW_USER, NEW_PID, NEW_NET = 0x20000, 0x10000000, 0x20000000, 0x40000000
_NEW_CGROUP, _NEW_UTS, _NEW_IPC = 0x2000000, 0x4000000, 0x8000000
ALL_NAMESPACES = NEW_MOUNTS | NEW_USER | NEW_NET | _NEW_CGROUP | _NEW_UTS | _NEW_IPC | NEW_PID

# Looked up here, once, instead of in each fork.
_prctl, _mount = libc.prctl, libc.mount
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p]
for _name in ("capset", "fork", "ioctl", "pivot_root", "setns", "socket", "syscall", "umount2", "unshare", "fflush"):
    getattr(libc, _name)


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def pidfd_open(pid: int) -> int:
    return _checked("pidfd_open", libc.syscall(_PIDFD_OPEN, pid, 0))


def memory_file(content: bytes = b"") -> int:
    descriptor = _checked("memfd_create", libc.memfd_create(b"kernelexec", _MFD_CLOEXEC))
    os.pwrite(descriptor, content, 0)
    return descriptor


def setns(pidfd: int, namespaces: int) -> None:
    _checked("setns", libc.setns(pidfd, namespaces))


def unshare(namespaces: int) -> None:
    failed = libc.unshare(namespaces) < 0
    if failed and ctypes.get_errno() == errno.ENOSPC:
        raise OSError("no more namespaces are allowed. Raise the limits in /proc/sys/user.")
    _checked("unshare", -failed)


class PidNamespace:
    """This process's own, which it comes back to after it has forked into another."""

    def __init__(self) -> None:
        self._own = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def fork_into(self, pidfd: int) -> int:
        setns(pidfd, NEW_PID)
        return self._fork(os.fork)

    def fork_into_new(self) -> int:
        """For a child that never has a thread. It is spared what Python does after a fork."""
        unshare(NEW_PID)
        return self._fork(lambda: _checked("fork", libc.fork()))

    def _fork(self, fork: Callable[[], int]) -> int:
        pid = -1
        try:
            pid = fork()
        finally:
            if pid:
                setns(self._own, NEW_PID)
        return pid

    def close(self) -> None:
        os.close(self._own)


def write_setting(path: str, value: bytes, folder: int | None = None) -> None:
    descriptor = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)


def enter_new_user_namespace(own_process: int, also: int = 0) -> None:
    """As the same user and group. `own_process` is this process's folder in /proc, and is closed."""
    uid, gid = os.getuid(), os.getgid()
    unshare(NEW_USER | also)
    write_setting("setgroups", b"deny", own_process)
    write_setting("uid_map", b"%d %d 1" % (uid, uid), own_process)
    write_setting("gid_map", b"%d %d 1" % (gid, gid), own_process)
    os.close(own_process)


def _mount_new(kind: bytes, target: str, flags: int, options: str = "") -> None:
    _checked(f"mounting {target}", _mount(kind, target.encode(), kind, flags, options.encode()))


def mount_tmpfs(target: str, options: str) -> None:
    _mount_new(b"tmpfs", target, _NOSUID | _NODEV, options)


def mount_proc(target: str) -> None:
    _mount_new(b"proc", target, _NOSUID | _NODEV | _NOEXEC)


def mount_terminals(target: str) -> None:
    _mount_new(b"devpts", target, _NOSUID | _NOEXEC, "newinstance,ptmxmode=0666,mode=620")


def bind(source: str, target: str) -> None:
    """With the mounts beneath it. What is read-only there is read-only here."""
    _checked(f"mounting {target}", _mount(os.fsencode(source), os.fsencode(target), None, _RECURSIVE_BIND, None))


def replace_root(new_root: str) -> None:
    """Nothing outside it stays in this mount namespace."""
    os.chdir(new_root)
    _checked("pivot_root", libc.pivot_root(b".", b"."))
    _checked("umount", libc.umount2(b".", _DETACH))
    os.chdir("/")


def bring_loopback_up() -> None:
    any_socket = _checked("socket", libc.socket(socket.AF_INET, socket.SOCK_DGRAM, 0))
    _checked("bringing loopback up", libc.ioctl(any_socket, _SET_INTERFACE_FLAGS, _LOOPBACK_UP))
    os.close(any_socket)


def keep_across_exec(capabilities: Sequence[int]) -> None:
    """These alone."""
    mask = sum(1 << capability for capability in capabilities)
    _checked("capset", libc.capset(_CAPABILITY_HEADER, struct.pack("6I", mask, mask, mask, 0, 0, 0)))
    for capability in capabilities:
        _checked("prctl", _prctl(_PR_CAP_AMBIENT, _AMBIENT_RAISE, capability, 0, 0))


def drop_capabilities() -> None:
    capability = 0
    while _prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    _checked("capset", libc.capset(_CAPABILITY_HEADER, _NO_CAPABILITIES))


class ChildSignals:
    """A descriptor that is readable when a child has ended. It needs no handler, which a fork would inherit."""

    def __init__(self) -> None:
        libc.sigprocmask(signal.SIG_BLOCK, _SIGCHLD_ONLY, None)
        self.descriptor = _checked("signalfd", libc.signalfd(-1, _SIGCHLD_ONLY, os.O_CLOEXEC))

    def close(self) -> None:
        os.close(self.descriptor)
        libc.sigprocmask(signal.SIG_UNBLOCK, _SIGCHLD_ONLY, None)


def set_dumpable(is_dumpable: bool) -> None:
    """Whether this process's memory and descriptors are open to others of the same user."""
    _checked("prctl", _prctl(_PR_SET_DUMPABLE, is_dumpable, 0, 0, 0))


def wake_on_signals() -> int:
    """A descriptor that is readable after any signal, such as a child's end. gVisor has no pidfd."""
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    return read


def load_filter(program: bytes) -> None:
    _checked("no_new_privs", _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    seccomp = _Filter(len(program) // _INSTRUCTION_BYTES, program)
    _checked("seccomp", _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(seccomp), 0, 0))
