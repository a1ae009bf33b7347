"""The memory limit where no cgroup can be had. Seccomp refuses the kinds of memory that it cannot see."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
import re
import signal
from pathlib import Path

from kernelexec.common.sizes import GIB, KIB
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread

_log = logging.getLogger(__name__)
# It looks again before the sandbox could have used up its room, within these bounds.
_FASTEST_GROWTH = 8 * GIB  # Bytes a second.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_RESIDENT = re.compile(rb"(?m)^(?:RssAnon|RssShmem|VmSwap|VmPTE):\s+(\d+)")
_PROPORTIONAL = re.compile(rb"(?m)^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")
_SYS_PIDFD_SEND_SIGNAL = 424  # Conda's Pythons do not have signal.pidfd_send_signal.


class Watchdog:
    def __init__(self, init_pidfd: int, limit: int) -> None:
        pid = re.findall(r"Pid:\s*(\d+)", Path(f"/proc/self/fdinfo/{init_pidfd}").read_text())[0]
        self.kills = 0
        self._root = f"/proc/{pid}/root"
        self._limit = limit

    async def watch(self) -> None:
        with ignoring(OSError, _log, "measuring a sandbox, which has gone"):
            while True:
                room = await in_thread(self._enforce)
                await asyncio.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, room / _FASTEST_GROWTH)))

    def _enforce(self) -> int:
        """Kill the largest process if the sandbox is over its limit. Return the room that is left."""
        disks = [os.statvfs(f"{self._root}/{name}") for name in ("tmp", "run")]
        room = self._limit - sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
        pids = [name for name in os.listdir(f"{self._root}/proc") if name.isdigit() and name != "1"]
        sizes = {pid: self._size(pid, "status", _RESIDENT) for pid in pids}
        if sum(sizes.values()) > room:
            # That counted shared pages once for each process. This does not, but takes milliseconds.
            sizes = {pid: self._size(pid, "smaps_rollup", _PROPORTIONAL) or size for pid, size in sizes.items()}
        room -= sum(sizes.values())
        if room < 0 and any(sizes.values()):
            self.kills += 1
            self._kill(max(sizes, key=sizes.__getitem__))
        return room

    def _size(self, pid: str, file_name: str, fields: re.Pattern[bytes]) -> int:
        """0 if it cannot be told."""
        threads = Path(self._root, "proc", pid, "task")
        with ignoring(OSError, _log, "measuring a process"):
            # Once the first thread has ended, its entry shows no memory, and the second's does.
            for thread in os.listdir(threads)[:2]:
                kibibytes = fields.findall((threads / thread / file_name).read_bytes())
                if kibibytes:
                    return KIB * sum(map(int, kibibytes))
        return 0

    def _kill(self, pid: str) -> None:
        """Through its folder in the sandbox's /proc, as its pid means nothing out here."""
        with ignoring(OSError, _log, "killing a process"):
            process = os.open(f"{self._root}/proc/{pid}", os.O_RDONLY)
            ctypes.CDLL(None).syscall(_SYS_PIDFD_SEND_SIGNAL, process, signal.SIGKILL, None, 0)
            os.close(process)
