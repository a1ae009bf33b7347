"""Measures whether the sandbox is at one of its limits, and looks at its other processes."""

import contextlib
import os
import re
import resource
import time
from pathlib import Path

# Under bubblewrap these are one file system. A container has one for each.
_WRITABLE_FOLDERS = ("/work", "/tmp", "/home/user", "/dev/shm")
# Linux also counts a few processes that the sandbox cannot see, and one that failed has just ended.
_UNSEEN_PROCESSES = 4
_SETTLING_SECONDS = 0.2


def disk_is_full() -> bool:
    for folder in _WRITABLE_FOLDERS:
        with contextlib.suppress(OSError):
            disk = os.statvfs(folder)
            if disk.f_bavail == 0 or (disk.f_files and disk.f_favail == 0):
                return True
    return False


def has_written_a_disk_full() -> bool:
    """Whether this process has written as much as there is room for. That holds after the file is removed, too."""
    try:
        written = re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())
        disks = [os.statvfs(folder) for folder in _WRITABLE_FOLDERS]
    except OSError:
        return False
    return any(int(count) >= disk.f_bavail * disk.f_frsize for count in written for disk in disks)


def has_used_all_descriptors() -> bool:
    """Linux never shrinks a process's table of descriptors, so this holds after they are closed too."""
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:  # There is none left to read it with.
        return True
    table_size = re.search(r"FDSize:\s*(\d+)", status)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return table_size is not None and int(table_size[1]) >= limit


def is_at_process_limit() -> bool:
    """For the rlimit alone. A cgroup counts its own refusals, and the host reads those."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    threads = 0
    for pid in all_pids():
        with contextlib.suppress(OSError):
            threads += len(os.listdir(f"/proc/{pid}/task"))
    return limit != resource.RLIM_INFINITY and threads + _UNSEEN_PROCESSES >= limit


def wait_for_busy_processes() -> None:
    """Wait a moment for processes that are still at work, such as a `tee` with the script's last lines."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while has_busy_process() and time.monotonic() < deadline:
        time.sleep(0.001)


def has_busy_process() -> bool:
    return any(state_of(pid) in (b"R", b"D") for pid in all_pids() if pid not in (1, os.getpid()))


def all_pids() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    except OSError:  # The cell has left no descriptor free.
        return []


def state_of(pid: int) -> bytes:
    """The letter that `ps` would show, or nothing once it has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return b""
