"""The memory limit where no cgroup can be had. Seccomp refuses the kinds of memory that it cannot see."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
import re
import signal
import time
from pathlib import Path

from kernelexec.common.sizes import GIB, KIB, bytes_in_use
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.sandbox.descriptors import root_of

_log = logging.getLogger(__name__)
# It looks again before the sandbox could have used up its room, within these bounds.
_FASTEST_GROWTH = 8 * GIB  # Bytes a second.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_SHARING_SECONDS = 20
_RESIDENT = re.compile(rb"(?m)^(?:RssAnon|RssShmem|VmSwap|VmPTE):\s+(\d+)")
_PROPORTIONAL = re.compile(rb"(?m)^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")
_SYS_PIDFD_SEND_SIGNAL = 424  # Conda's Pythons do not have signal.pidfd_send_signal.


class Watchdog:
    def __init__(self, init_pidfd: int, limit: int) -> None:
        self.kills = 0
        self._root = root_of(init_pidfd)
        self._limit = limit
        self._shared_sizes: dict[str, tuple[int, float]] = {}  # Of each process, with when that was measured.

    async def watch(self) -> None:
        """Until it is cancelled."""
        while True:
            room = self._limit // 2
            with ignoring(OSError, _log, "measuring a sandbox"):  # Such as when the host is out of descriptors.
                room = await in_thread(self._enforce)
            await asyncio.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, room / _FASTEST_GROWTH)))

    def _file_bytes(self) -> int:
        return sum(bytes_in_use(os.statvfs(f"{self._root}/{name}")) for name in ("tmp", "run"))

    def _resident_sizes(self) -> dict[str, int]:
        """These count a shared page once for each process."""
        pids = [name for name in os.listdir(f"{self._root}/proc") if name.isdigit() and name != "1"]
        return {pid: self._size(pid, "status", _RESIDENT) for pid in pids}

    def _proportional_size(self, pid: str, resident_size: int) -> int:
        """This takes milliseconds."""
        return self._size(pid, "smaps_rollup", _PROPORTIONAL) or resident_size

    def memory_used(self) -> int:
        """What a process shares changes slowly, so that is measured only now and then."""
        sizes = self._resident_sizes()
        now = time.monotonic()
        known = {pid: shared for pid, shared in self._shared_sizes.items() if now - shared[1] < _SHARING_SECONDS}
        self._shared_sizes = {
            pid: known.get(pid) or (size - self._proportional_size(pid, size), now) for pid, size in sizes.items()
        }
        return self._file_bytes() + sum(max(0, size - self._shared_sizes[pid][0]) for pid, size in sizes.items())

    def _enforce(self) -> int:
        """Kill the largest process if the sandbox is over its limit. Return the room that is left."""
        room = self._limit - self._file_bytes()
        sizes = self._resident_sizes()
        if sum(sizes.values()) > room:
            sizes = {pid: self._proportional_size(pid, size) for pid, size in sizes.items()}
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
