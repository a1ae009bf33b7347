"""The bubblewrap runtime: an outer sandbox with the launcher and templates, and an inner one for each use."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.images.store import Image
from kernelexec.sandbox.bubblewrap.launcher import Launcher
from kernelexec.sandbox.bubblewrap.sandbox import BubblewrapSandbox
from kernelexec.sandbox.limits.cgroups import CgroupTree
from kernelexec.sandbox.protocol import Limits, Template

_log = logging.getLogger(__name__)


class BubblewrapRuntime:
    forks = True

    def __init__(self, launcher: Launcher, cgroups: CgroupTree | None) -> None:
        self._launcher = launcher
        self._cgroups = cgroups

    @classmethod
    async def start(cls, image: Image, settings: Settings) -> BubblewrapRuntime:
        launcher = await Launcher.start(image, settings)
        cgroups = None
        if settings.cgroups:
            with ignoring(OSError, _log, "making a cgroup, so the watchdog takes over"):
                cgroups = await in_thread(CgroupTree, launcher.pid, Limits.of(settings), settings.total_memory)
        return cls(launcher, cgroups)

    @property
    def is_alive(self) -> bool:
        return self._launcher.is_alive

    @property
    def enforcement(self) -> str:
        return self._cgroups.description if self._cgroups else "rlimits, CPU affinity, seccomp and a memory watchdog"

    def is_warm(self, template: Template) -> bool:
        return self._launcher.is_warm(template)

    async def create(self, limits: Limits, packages: Mapping[str, Path]) -> BubblewrapSandbox:
        cgroup = self._cgroups.create(limits) if self._cgroups else None
        sandbox = BubblewrapSandbox(self._launcher, limits, cgroup)
        try:
            await sandbox.start(packages)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def stop(self) -> None:
        self._launcher.stop()

    async def close(self) -> None:
        await self._launcher.close()
        if self._cgroups:
            await in_thread(self._cgroups.remove)
