"""The seccomp filter of every process in a sandbox, compiled by libseccomp."""

import ctypes
import errno
import os
import stat
from functools import cache

from . import linux

_REFUSED = """
    acct add_key bpf chroot clock_adjtime clock_settime delete_module fanotify_init finit_module fsconfig
    fsmount fsopen fspick init_module ioperm iopl kcmp kexec_file_load kexec_load keyctl lookup_dcookie
    modify_ldt mount mount_setattr move_mount name_to_handle_at open_by_handle_at open_tree perf_event_open
    pidfd_getfd pivot_root process_madvise process_vm_readv process_vm_writev ptrace quotactl quotactl_fd
    reboot request_key setns settimeofday swapoff swapon syslog umount2 unshare uselib userfaultfd vhangup
"""
# Programs take "not implemented" as the cue to use an older call. The flags of clone3 cannot be filtered.
_ABSENT = "clone3 io_uring_setup io_uring_enter io_uring_register"
# Without a cgroup, these hold memory that no process shows, or undo the CPU limit.
_ABSENT_WITHOUT_CGROUP = "memfd_create memfd_secret shmget msgget semget mq_open sched_setaffinity"
# The calls that set a file's mode, and which argument that is.
_MODES = {
    "chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1, "open": 2, "openat": 3,
    "mknod": 1, "mknodat": 2,
}  # fmt: skip
_SOCKET_FAMILIES = {1, 2, 10, 16}  # Unix, IPv4, IPv6 and netlink. A vsock would reach past the namespace.
_NAMESPACE_FLAGS = [1 << bit for bit in range(32) if linux.ALL_NAMESPACES >> bit & 1]

# libseccomp's own numbers.
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_GREATER, _MASKED_EQUAL = 6, 7
_INT = 0xFFFFFFFF
_OPTIMIZE, _BINARY_TREE = 8, 2


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("op", ctypes.c_int),
        ("a", ctypes.c_uint64),
        ("b", ctypes.c_uint64),
    )


_Rule = tuple[str, int, _Comparison | None]  # A system call, its error, and the test of its arguments, if any.


def _rules(has_cgroup: bool) -> list[_Rule]:
    absent = _ABSENT if has_cgroup else f"{_ABSENT} {_ABSENT_WITHOUT_CGROUP}"
    rules: list[_Rule] = []
    rules += [(name, errno.EPERM, None) for name in _REFUSED.split()]
    rules += [(name, errno.ENOSYS, None) for name in absent.split()]
    rules += [("clone", errno.EPERM, _Comparison(0, _MASKED_EQUAL, flag, flag)) for flag in _NAMESPACE_FLAGS]

    highest_family = max(_SOCKET_FAMILIES)
    other_families = [family for family in range(highest_family) if family not in _SOCKET_FAMILIES]
    rules += [("socket", errno.EAFNOSUPPORT, _Comparison(0, _MASKED_EQUAL, _INT, family)) for family in other_families]
    rules.append(("socket", errno.EAFNOSUPPORT, _Comparison(0, _GREATER, highest_family, 0)))

    # Pid 1 does the killing, so it must not be slowed down or starved of resources.
    pid_arguments = {"prlimit64": 0, "sched_setscheduler": 0, "sched_setattr": 0, "setpriority": 1}
    rules += [(name, errno.EPERM, _Comparison(index, _MASKED_EQUAL, _INT, 1)) for name, index in pid_arguments.items()]
    return rules


@cache
def program(*, has_cgroup: bool) -> bytes:
    return _compiled(_rules(has_cgroup))


def workdir_program() -> bytes:
    """A second filter. A set-id program in a host folder would give its owner's rights to whoever ran it."""
    rules: list[_Rule] = [("openat2", errno.ENOSYS, None)]  # Its mode cannot be filtered.
    for bit in (stat.S_ISUID, stat.S_ISGID):
        rules += [(name, errno.EPERM, _Comparison(index, _MASKED_EQUAL, bit, bit)) for name, index in _MODES.items()]
    return _compiled(rules)


def _compiled(rules: list[_Rule]) -> bytes:
    library = ctypes.CDLL("/usr/lib/libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    library.seccomp_attr_set(context, _OPTIMIZE, _BINARY_TREE)
    for name, code, test in rules:
        number = library.seccomp_syscall_resolve_name(name.encode())
        if library.seccomp_rule_add_array(context, _ERRNO | code, number, bool(test), test and ctypes.byref(test)):
            raise OSError(f"libseccomp refused the rule for {name}")
    with open(linux.memory_file(), "rb") as file:
        if library.seccomp_export_bpf(context, file.fileno()):
            raise OSError("libseccomp could not compile the filter")
        return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def compile_ahead() -> None:
    """So that no fork has to."""
    program(has_cgroup=True)
    program(has_cgroup=False)
