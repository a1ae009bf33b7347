"""System calls that the image's Python does not offer."""

import ctypes
import os
import signal

libc = ctypes.CDLL(None, use_errno=True)

_PIDFD_OPEN = 434
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_MS_NOSUID_NODEV = 6
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21

NEW_MOUNTS, NEW_USER, NEW_NET = 0x20000, 0x10000000, 0x40000000
ALL_NAMESPACES = NEW_MOUNTS | NEW_USER | NEW_NET | 0x2000000 | 0x4000000 | 0x8000000 | 0x20000000


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, *arguments: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def pidfd_open(pid: int) -> int:
    return _checked("pidfd_open", libc.syscall(_PIDFD_OPEN, pid, 0))


def memory_file(content: bytes = b"") -> int:
    descriptor = _checked("memfd_create", libc.memfd_create(b"kernelexec", 1))
    os.pwrite(descriptor, content, 0)
    return descriptor


def setns(pidfd: int, namespaces: int) -> None:
    _checked("setns", libc.setns(pidfd, namespaces))


def own_mounts() -> None:
    """Gain the right to mount, in a namespace that only this process and its children see."""
    uid, gid = os.getuid(), os.getgid()
    _checked("unshare", libc.unshare(NEW_USER | NEW_MOUNTS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def mount_tmpfs(target: str, options: str) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID_NODEV)
    _checked("mount", libc.mount(b"tmpfs", target.encode(), b"tmpfs", flags, options.encode()))


def drop_capabilities() -> None:
    capability = 0
    while _prctl(_PR_CAPBSET_DROP, capability) == 0:
        capability += 1
    _checked("capset", libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()))


def use_huge_pages() -> None:
    """Move the heap to huge pages where Linux allows it. A fork then has far fewer entries to copy and free."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for region in regions:
        if region[1] == "rw-p" and region[5:] in ([], ["[heap]"]):
            start, end = (int(edge, 16) for edge in region[0].split("-"))
            for page in range(-(-start // _HUGE_PAGE) * _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def hide_memory() -> None:
    """Close this process's memory and descriptors to others of the same user."""
    _checked("prctl", _prctl(_PR_SET_DUMPABLE, 0))


def wake_on_signals() -> int:
    """A descriptor that is readable after any signal, such as a child's end. gVisor has no pidfd."""
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    return read


def load_filter(program: bytes) -> None:
    _checked("no_new_privs", _prctl(_PR_SET_NO_NEW_PRIVS, 1))
    seccomp = _Filter(len(program) // 8, program)
    _checked("seccomp", _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(seccomp)))
