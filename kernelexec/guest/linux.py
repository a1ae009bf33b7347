"""System calls that the image's Python does not offer."""

import ctypes
import os
import signal

libc = ctypes.CDLL(None, use_errno=True)

_PIDFD_OPEN = 434
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8
_CAPABILITY_VERSION_3 = 0x20080522
_MS_NOSUID_NODEV = 6
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
_MFD_CLOEXEC = 1

NEW_MOUNTS, NEW_USER, NEW_NET = 0x20000, 0x10000000, 0x40000000
_NEW_CGROUP, _NEW_UTS, _NEW_IPC, _NEW_PID = 0x2000000, 0x4000000, 0x8000000, 0x20000000
ALL_NAMESPACES = NEW_MOUNTS | NEW_USER | NEW_NET | _NEW_CGROUP | _NEW_UTS | _NEW_IPC | _NEW_PID


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, *arguments: int) -> int:
    padded = (*arguments, 0, 0, 0, 0)[:4]  # Linux refuses some options unless the rest are zero.
    return int(libc.prctl(option, *map(ctypes.c_ulong, padded)))


def pidfd_open(pid: int) -> int:
    return _checked("pidfd_open", libc.syscall(_PIDFD_OPEN, pid, 0))


def memory_file(content: bytes = b"") -> int:
    descriptor = _checked("memfd_create", libc.memfd_create(b"kernelexec", _MFD_CLOEXEC))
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
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    empty_sets = (ctypes.c_uint32 * 6)()
    _checked("capset", libc.capset(header, empty_sets))


def use_huge_pages() -> None:
    """Move the heap to huge pages where Linux allows it. A fork then has far fewer entries to copy and free."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for addresses, permissions, _offset, _device, _inode, *name in regions:
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            first_whole_page = start + -start % _HUGE_PAGE
            for page in range(first_whole_page, end - _HUGE_PAGE + 1, _HUGE_PAGE):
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
    seccomp = _Filter(len(program) // _INSTRUCTION_BYTES, program)
    _checked("seccomp", _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(seccomp)))
