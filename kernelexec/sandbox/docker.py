"""The container runtime: one container for each call or session, on Docker, Podman or gVisor."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ..config import Settings, machine_cpus
from ..errors import InputError, SandboxError
from ..images.program import ENVIRONMENT, GUEST_TARGET, SANDBOX_USER, guest_command
from ..images.store import Image
from ..threads import in_thread
from . import engine, walls
from .agent_client import AgentFiles, Door
from .cgroups import read_counters
from .descriptors import has_hung_up
from .janitor import Janitor
from .runtime import KernelEnds, Limits, Template

# gVisor's own kernel counts against the container's memory.
_GVISOR_MEMORY = 128 * 2**20


class Docker:
    forks = False

    def __init__(self, found: engine.Engine, image: Image, settings: Settings) -> None:
        self.engine, self._image, self._mounts = found, image, settings.mounts
        self.is_gvisor = found.name == "gvisor"
        # Podman joins a mount's fields with commas, and would read the rest of the path as options.
        for path in (image.folder, *self._mounts, *self._mounts.values()) if found.name == "podman" else ():
            if "," in str(path):
                raise InputError(f"Podman cannot mount {path}, as its path has a comma.")
        try:
            self._tag = found.load(image)
        except engine.EngineErrors as error:
            raise SandboxError(f"Cannot import the image into {found.name}: {error}") from None
        self._owner = secrets.token_hex(8)
        self._doors = Path(tempfile.gettempdir(), f"kernelexec-{self._owner}")
        self._janitor = Janitor(
            [self._doors], [sys.executable, "-P", "-m", engine.__name__, found.address, self._owner]
        )
        self._doors.mkdir(0o700)
        self._numbers = itertools.count()
        self.sandboxes: set[Container] = set()
        self.alive = True

    @property
    def enforcement(self) -> str:
        missing = [
            name
            for name in ("MemoryLimit", "PidsLimit", "CpuCfsQuota")
            if self.engine.info.get(name) is False
        ]
        return f"the engine's cgroups{', without ' + ', '.join(missing) if missing else ''}"

    def is_warm(self, template: Template) -> bool:
        return True

    def launch(self, limits: Limits, packages: Path | None, door: Path) -> str:
        api = self.engine.api
        door.mkdir()
        door.chmod(0o777)  # For the container's user. The folder above keeps the host's other users out.
        shown = {
            GUEST_TARGET: self._image.guest,
            **self._mounts,
            **({"/opt/packages": packages} if packages else {}),
        }
        sizes = dict.fromkeys(("/work", "/tmp", "/home/user", "/dev/shm"), walls.scratch_options(limits)) | {
            "/run": walls.RUN_OPTIONS
        }
        memory = limits.memory + _GVISOR_MEMORY * self.is_gvisor
        options = self.engine.confined | {
            "network_mode": "none",
            "auto_remove": True,
            "log_config": {"type": "none"},
            "mounts": engine.binds(shown, read_only=True)
            + engine.binds({"/run/host": door}, read_only=False),
            "tmpfs": {target: self._tmpfs(size) for target, size in sizes.items()},
            "mem_limit": memory,
            "memswap_limit": memory,
            "ulimits": self.engine.ulimits(limits.open_files),
        }
        # Under gVisor a cgroup would count its own threads, so the cell's processes are counted inside.
        options |= {"runtime": engine.GVISOR} if self.is_gvisor else {"pids_limit": limits.processes}
        if limits.cpus < machine_cpus():
            options |= {"cpu_period": 100_000, "cpu_quota": 100_000 * limits.cpus}
        container: str = api.create_container(
            self._tag,
            guest_command("agent", "-S"),
            user=f"{SANDBOX_USER}:{SANDBOX_USER}",
            hostname="sandbox",
            environment=ENVIRONMENT,
            labels={engine.OWNER_LABEL: self._owner},
            use_config_proxy=False,
            host_config=api.create_host_config(**options),
        )["Id"]
        try:
            api.start(container)
        except engine.EngineErrors:
            self.remove(container)
            raise
        return container

    def _tmpfs(self, options: str) -> str:
        unknown = ("mode=",) if self.engine.name == "docker" else ("mode=", "nr_inodes=")
        return ",".join(
            [
                "exec",
                "mode=1777",
                *(option for option in options.split(",") if not option.startswith(unknown)),
            ]
        )

    def is_running(self, container: str) -> bool:
        with contextlib.suppress(*engine.EngineErrors):
            return bool(self.engine.api.inspect_container(container)["State"]["Running"])
        return False

    def ran_out_of_memory(self, container: str, since: int) -> bool:
        with contextlib.suppress(*engine.EngineErrors):
            filters = {"container": container, "event": "oom"}
            with contextlib.closing(
                self.engine.api.events(since, time.time() + 1, filters, decode=True)
            ) as events:
                return any(events)
        return False

    def remove(self, container: str) -> None:
        with contextlib.suppress(*engine.EngineErrors):  # It may have removed itself.
            self.engine.api.remove_container(container, force=True)
        with contextlib.suppress(*engine.EngineErrors):
            for _ in range(200):
                self.engine.api.inspect_container(container)
                time.sleep(0.05)

    async def create(self, limits: Limits, packages: Path | None) -> Container:
        folder = self._doors / str(next(self._numbers))
        try:
            container = Container(self, await in_thread(self.launch, limits, packages, folder))
            try:
                await container.connect(folder / "agent")
            except BaseException:
                await container.close()
                raise
        except engine.EngineErrors as error:
            raise SandboxError(f"Cannot create a sandbox: {self.engine.name} says: {error}") from None
        finally:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
        return container

    async def stop(self) -> None:
        self.alive = False
        for sandbox in self.sandboxes:
            sandbox.hang_up()

    async def close(self) -> None:
        await in_thread(self._janitor.sweep)
        self.engine.api.close()


class Container:
    files: AgentFiles

    def __init__(self, runtime: Docker, container: str) -> None:
        self._runtime, self._id, self._born = runtime, container, int(time.time()) - 1
        self._door: Door | None = None
        self._lifeline: socket.socket | None = None
        self._talking = asyncio.Lock()
        self._hits: Counter[str] = Counter()
        runtime.sandboxes.add(self)

    async def connect(self, path: Path) -> None:
        for attempt in itertools.count(1):
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, PermissionError):
                self._door = self._door or Door(path)
                self._lifeline = await self._door.ask({"do": "lifeline"})
                self.files = AgentFiles(self._door)
                return
            if attempt % 100 == 0 and not (
                self._runtime.alive and await in_thread(self._runtime.is_running, self._id)
            ):
                hint = (
                    f" gVisor must be allowed to make a socket. {engine.GVISOR_ADVICE}"
                    if self._runtime.is_gvisor
                    else ""
                )
                reason = "".join(f"\n{file.read_text()}" for file in path.parent.glob("failure"))
                raise SandboxError(
                    f"Cannot create a sandbox: its container ended as it started.{hint}{reason}"
                )
            await asyncio.sleep(0.005)

    @property
    def alive(self) -> bool:
        return self._lifeline is not None and not has_hung_up(self._lifeline)

    async def _ask(self, **request: Any) -> socket.socket:
        assert self._door
        return await self._door.ask(request)

    async def start_kernel(self, template: Template, request: dict[str, Any]) -> KernelEnds:
        request = request | {"count_processes": self._runtime.is_gvisor}
        with contextlib.ExitStack() as undo:
            ends = [
                undo.enter_context(
                    await self._ask(do="kernel", id=request["token"], part=part, request=request)
                )
                for part in ("control", "shell", "iopub", "stdout", "stderr")
            ]
            undo.pop_all()
        return KernelEnds(*ends)

    async def listen(self, port: int) -> None:
        (await self._ask(do="listen", port=port)).close()

    async def accept(self, port: int) -> socket.socket:
        return await self._ask(do="accept", port=port)

    def claim(self) -> None:
        """The engine's limits hold from the start."""

    async def _command(self, letter: bytes) -> bytes:
        """If the agent does not answer in time, the container goes instead."""
        assert self._lifeline
        async with self._talking:
            try:
                self._lifeline.send(letter, socket.MSG_NOSIGNAL)
                return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(self._lifeline, 4096), 5)
            except OSError:
                self.hang_up()
                return b""

    async def limits_hit(self) -> Counter[str]:
        if self.alive and not self._runtime.is_gvisor:
            self._hits |= read_counters(await self._command(b"m"), await self._command(b"p"))
        if not self.alive and await in_thread(self._runtime.ran_out_of_memory, self._id, self._born):
            self._hits["memory"] += 1
        return self._hits.copy()

    async def stop_processes(self) -> None:
        if not await self._command(b"k"):
            await in_thread(self._runtime.remove, self._id)

    finish = stop_processes

    def hang_up(self) -> None:
        if self._lifeline:
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self._runtime.sandboxes.discard(self)
        for end in (self._lifeline, self._door):
            if end:
                end.close()
        await in_thread(self._runtime.remove, self._id)
