"""The memory limit where no cgroup can be had. Seccomp refuses the kinds of memory that it cannot see."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path

from ..threads import in_thread

_FASTEST_GROWTH = 8 * 2**30  # Bytes a second.


class Watchdog:
    def __init__(self, init_pidfd: int, limit: int) -> None:
        pid = re.findall(r"Pid:\s*(\d+)", Path(f"/proc/self/fdinfo/{init_pidfd}").read_text())[0]
        self._root, self._limit = f"/proc/{pid}/root", limit
        self.kills = 0

    async def watch(self) -> None:
        with contextlib.suppress(OSError):  # The sandbox has gone.
            while True:
                room = await in_thread(self._enforce)
                await asyncio.sleep(min(0.5, max(0.01, room / _FASTEST_GROWTH)))

    def _enforce(self) -> int:
        """Kill the largest process if the sandbox is over its limit. Return the room that is left."""
        disks = (os.statvfs(f"{self._root}/{name}") for name in ("work", "run"))
        room = self._limit - sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
        pids = [name for name in os.listdir(f"{self._root}/proc") if name.isdigit() and name != "1"]
        sizes = {pid: self._size(pid, "status", rb"(?:RssAnon|RssShmem|VmSwap|VmPTE)") or 0 for pid in pids}
        if sum(sizes.values()) > room:
            # That counted shared pages once for each process. This does not, but takes milliseconds.
            sizes = {
                pid: self._size(pid, "smaps_rollup", rb"(?:Pss_Anon|Pss_Shmem|SwapPss)") or size
                for pid, size in sizes.items()
            }
        room -= sum(sizes.values())
        if room < 0 and any(sizes.values()):
            self.kills += 1
            self._kill(max(sizes, key=sizes.__getitem__))
        return room

    def _size(self, pid: str, name: str, fields: bytes) -> int | None:
        # Through any thread: once the first has ended, the process's own entry shows no memory.
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"{self._root}/proc/{pid}/task")[:2]:
                text = Path(f"{self._root}/proc/{pid}/task/{thread}/{name}").read_bytes()
                if found := re.findall(rb"(?m)^" + fields + rb":\s+(\d+)", text):
                    return 1024 * sum(map(int, found))
        return None

    def _kill(self, pid: str) -> None:
        with contextlib.suppress(OSError):
            process = os.open(f"{self._root}/proc/{pid}", os.O_RDONLY)
            try:
                pidfd_send_signal(process, signal.SIGKILL)
            finally:
                os.close(process)


def pidfd_send_signal(process: int, number: int) -> None:
    import ctypes  # Conda's Pythons do not have signal.pidfd_send_signal.

    ctypes.CDLL(None).syscall(424, process, number, None, 0)
