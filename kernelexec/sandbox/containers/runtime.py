"""The container runtime: one container for each call or session."""

from __future__ import annotations

import itertools
import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelexec.common.sizes import MIB, machine_cpus
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import InputError, SandboxError
from kernelexec.images.program import ENVIRONMENT, GUEST_TARGET, SANDBOX_USER, aliases_beside, guest_command
from kernelexec.images.store import Image
from kernelexec.sandbox.containers.container import Container
from kernelexec.sandbox.containers.engine import ENGINE_ERRORS, GVISOR, OWNER_LABEL, Engine, binds
from kernelexec.sandbox.environment import RUN_TMPFS_OPTIONS, WRITABLE_FOLDERS, disk_tmpfs_options
from kernelexec.sandbox.janitor import Janitor
from kernelexec.sandbox.limits.cgroups import CPU_PERIOD
from kernelexec.sandbox.protocol import Limits, Template
from kernelexec.sandbox.workdir import inner_mounts

_log = logging.getLogger(__name__)
_GVISOR_MEMORY = 128 * MIB  # Its own kernel counts against the container's memory.


def _folder_for_sockets(cache: Path) -> Path:
    """The engine must see it too, and a service of systemd may have a /tmp of its own."""
    is_service = "INVOCATION_ID" in os.environ or "systemd-private" in Path("/proc/self/mountinfo").read_text()
    return cache if is_service and os.access(cache, os.W_OK) else Path(tempfile.gettempdir())


class ContainerRuntime:
    forks = False

    def __init__(self, engine: Engine, image: Image, settings: Settings) -> None:
        """This blocks, while the image is imported."""
        self.is_alive = True
        self._engine = engine
        self._image = image
        self._mounts = settings.mounts
        self._workdir = settings.workdir
        self._workdir_mounts = inner_mounts(settings)
        self._user, self._group = self._identity()
        self._check_paths()
        try:
            self._tag = engine.load(image, aliases_beside(self._mounts))
        except ENGINE_ERRORS as error:
            raise SandboxError(f"Cannot import the image into {engine.name}: {error}") from None
        self._owner = secrets.token_hex(8)
        self._socket_folders = _folder_for_sockets(settings.cache_dir) / f"kernelexec-{self._owner}"
        sweep = [sys.executable, "-P", "-m", Engine.__module__, engine.address, self._owner, str(self._socket_folders)]
        self._janitor = Janitor([self._socket_folders], sweep)
        self._socket_folders.mkdir(0o700)
        self._accounts = self._write_accounts() if self._workdir else {}
        self._numbers = itertools.count()
        self._containers: set[Container] = set()

    def _identity(self) -> tuple[int, int]:
        """With a workdir, cells run as its owner, so that their files are that owner's."""
        if self._workdir is None:
            return SANDBOX_USER, SANDBOX_USER
        owner = self._workdir.stat()
        return (0, 0) if self._engine.is_rootless else (owner.st_uid, owner.st_gid)

    def _write_accounts(self) -> dict[str, Path]:
        """Files that give the workdir's owner the name of the sandbox's user, by their paths in a container."""
        lines = {
            "passwd": f"user:x:{self._user}:{self._group}::/home/user:/bin/bash\n",
            "group": f"user:x:{self._group}:\n",
        }
        for name, line in lines.items():
            (self._socket_folders / name).write_text(line)
            (self._socket_folders / name).chmod(0o644)
        return {f"/etc/{name}": self._socket_folders / name for name in lines}

    def _check_paths(self) -> None:
        """Podman joins a mount's fields with commas, and would read the rest of a path as options."""
        for path in (self._image.folder, *self._mounts, *self._mounts.values(), self._workdir, *self._workdir_mounts):
            if self._engine.name == "podman" and "," in str(path):
                raise InputError(f"Podman cannot mount {path}, as its path has a comma.")

    @property
    def enforcement(self) -> str:
        missing = " or ".join(self._engine.missing_controllers)
        return f"the engine's cgroups, with no limit on {missing}" if missing else "the engine's cgroups"

    def is_warm(self, template: Template) -> bool:
        return False

    async def create(self, limits: Limits, packages: Mapping[str, Path]) -> Container:
        socket_folder = self._socket_folders / str(next(self._numbers))
        try:
            container_id = await in_thread(self._launch, limits, packages, socket_folder)
            return await self._connect(container_id, socket_folder)
        except ENGINE_ERRORS as error:
            raise SandboxError(f"Cannot create a sandbox: {self._engine.name} says: {error}") from None
        finally:
            with ignoring(FileNotFoundError, _log, "removing a container's socket folder"):
                shutil.rmtree(socket_folder)

    async def _connect(self, container_id: str, socket_folder: Path) -> Container:
        container = Container(self._engine, container_id, on_close=self._containers.discard)
        self._containers.add(container)
        if not self.is_alive:
            container.hang_up()
        try:
            await container.connect(socket_folder)
        except BaseException:
            await container.close()
            raise
        return container

    def _launch(self, limits: Limits, packages: Mapping[str, Path], socket_folder: Path) -> str:
        socket_folder.mkdir()
        socket_folder.chmod(0o777)  # For the container's user. The folder above keeps the host's other users out.
        shown = {GUEST_TARGET: self._image.guest, **self._mounts, **packages, **self._accounts}
        writable = {"/run/host": socket_folder}
        if self._workdir:
            writable["/work"] = self._workdir
            for name, is_writable in self._workdir_mounts.items():
                (writable if is_writable else shown)[f"/work/{name}"] = self._workdir / name
        api = self._engine.api
        host_config = api.create_host_config(
            network_mode="none",
            auto_remove=True,
            log_config={"type": "none"},
            mounts=binds(shown, read_only=True) + binds(writable, read_only=False),
            **self._engine.confinement,
            **self._limit_options(limits),
        )
        container_id: str = api.create_container(
            self._tag,
            [*guest_command("container_init", "-S"), *(["with-workdir"] if self._workdir else [])],
            user=f"{self._user}:{self._group}",
            hostname="sandbox",
            environment=ENVIRONMENT,
            labels={OWNER_LABEL: self._owner},
            use_config_proxy=False,
            host_config=host_config,
        )["Id"]
        try:
            api.start(container_id)
        except ENGINE_ERRORS:
            self._engine.remove(container_id)
            raise
        return container_id

    def _limit_options(self, limits: Limits) -> dict[str, Any]:
        tmpfs = dict.fromkeys(WRITABLE_FOLDERS, disk_tmpfs_options(limits)) | {"/run": RUN_TMPFS_OPTIONS}
        if self._workdir:
            del tmpfs["/work"]
        memory = limits.memory + (_GVISOR_MEMORY if self._engine.is_gvisor else 0)
        options: dict[str, Any] = {
            "tmpfs": {target: self._tmpfs_options(given) for target, given in tmpfs.items()},
            "mem_limit": memory,
            "memswap_limit": memory,
            "ulimits": self._engine.ulimits(limits.open_files),
        }
        if self._engine.is_gvisor:  # A cgroup would count its own threads, so processes are counted inside.
            options["runtime"] = GVISOR
        else:
            options["pids_limit"] = limits.processes
        if limits.cpus < machine_cpus() and "cpu" not in self._engine.missing_controllers:
            options.update(cpu_period=CPU_PERIOD, cpu_quota=CPU_PERIOD * limits.cpus)
        return options

    def _tmpfs_options(self, given: str) -> str:
        """A container's tmpfs belongs to root, so it is open to all. Only Docker can limit its inodes."""
        dropped = ("mode=",) if self._engine.name == "docker" else ("mode=", "nr_inodes=")
        kept = [option for option in given.split(",") if not option.startswith(dropped)]
        return ",".join(["exec", "mode=1777", *kept])

    async def stop(self) -> None:
        self.is_alive = False
        for container in self._containers:
            container.hang_up()

    async def close(self) -> None:
        await in_thread(self._janitor.sweep)
        self._engine.api.close()
