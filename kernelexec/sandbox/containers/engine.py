"""A container engine behind the Docker API: finding it, giving it images, and asking it about containers."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound, NotFound
from docker.types import Mount

from kernelexec.common.own_cgroup import own_path, places_of
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.errors import SandboxError
from kernelexec.images.program import ENVIRONMENT, LINKS, Program
from kernelexec.images.staging import locked
from kernelexec.images.store import Image

OWNER_LABEL = "kernelexec.owner"
_LATE_SWEEPS = 3
GVISOR = "runsc"
GVISOR_ADVICE = "Register it with `sudo runsc install -- --host-uds=create --network=none`, and restart Docker."
ENGINE_ERRORS = (DockerException, OSError)  # Those of requests are OSErrors.
_log = logging.getLogger(__name__)
_REQUEST_SECONDS, _PROGRAM_SECONDS = 600, 3600
_REMOVAL_SECONDS, _REMOVAL_POLL_SECONDS = 10, 0.05
_EVENT_SECONDS = 3  # A busy engine hears of a kill some time after it.
_MOST_CONNECTIONS = 32
_CONTROLLER_FLAGS = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}  # As Docker names them.
_PROGRAM_OPEN_FILES = 1024
_PODMAN_PROCESSES = 16384  # For all containers together. Each has a cgroup for its own.


def _addresses(name: str) -> list[str]:
    is_podman = name == "podman"
    named = os.environ.get("CONTAINER_HOST" if is_podman else "DOCKER_HOST")
    if named:
        return [named]
    per_user = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    socket_name = "podman/podman.sock" if is_podman else "docker.sock"
    return [f"unix://{per_user}/{socket_name}", f"unix:///run/{socket_name}"]


def advice(name: str) -> str:
    """For when `find_engine` finds none."""
    places = " or ".join(_addresses(name))
    if name == "podman":
        return f"no local engine answers at {places}. Start `systemctl --user start podman.socket`."
    start = "Start Docker, with this user in its group."
    if name == "gvisor":
        return f"no local engine with the {GVISOR} runtime answers at {places}. {start} {GVISOR_ADVICE}"
    return f"no local engine answers at {places}. {start}"


def find_engine(name: str) -> Engine | None:
    for address in _addresses(name):
        if not address.startswith("unix://"):  # An engine has to see the host's folders and sockets.
            continue
        with ignoring(ENGINE_ERRORS, _log, f"looking for {name}"):
            api = docker.APIClient(address, version="auto", timeout=_REQUEST_SECONDS, max_pool_size=_MOST_CONNECTIONS)
            info = api.info()
            if name != "gvisor" or GVISOR in info.get("Runtimes", ()):
                return Engine(name, address, api, info)
            api.close()
    return None


def binds(paths: Mapping[str, Path], *, read_only: bool) -> list[Mount]:
    return [Mount(target, str(source), type="bind", read_only=read_only) for target, source in paths.items()]


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    if entry.name in ("./work", "./tmp", "./home/user", "./run"):
        entry.mode = 0o1777  # runc gives a tmpfs the mode of the folder beneath it.
    entry.mtime = int(entry.mtime)  # A fraction would cost each file an extra header.
    return entry


def _add_links(archive: tarfile.TarFile, links: Mapping[str, str] = LINKS) -> None:
    for name, target in links.items():
        link = tarfile.TarInfo(name.removeprefix("/"))
        link.type = tarfile.SYMTYPE
        link.linkname = target
        archive.addfile(link)


class Engine:
    """Every method blocks."""

    def __init__(self, name: str, address: str, api: Any, info: dict[str, Any]) -> None:
        self.name = name
        self.address = address
        self.api = api
        self.info = info
        self.is_gvisor = name == "gvisor"
        # There the host's user is root inside the containers.
        self.is_rootless = any("rootless" in option for option in info.get("SecurityOptions", ()))
        self.confinement: dict[str, Any] = {
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
        }
        if any("selinux" in option for option in info.get("SecurityOptions", ())):
            # It would refuse the cache, the mounts and pid 1's socket. To label those would change the user's files.
            self.confinement["security_opt"].append("label=disable")
        self.missing_controllers = self._missing_controllers()
        if name == "podman" and info.get("CgroupDriver") == "cgroupfs" and own_path():
            self.confinement["cgroup_parent"] = own_path()

    def _missing_controllers(self) -> list[str]:
        if self.name == "podman":  # What it tells a Docker client is true only of cgroup v1.
            present = self.api.get(f"{self.api.base_url}/v4.0.0/libpod/info").json()["host"]["cgroupControllers"]
            return [name for name in _CONTROLLER_FLAGS if name not in (present or ())]
        return [name for name, flag in _CONTROLLER_FLAGS.items() if self.info.get(flag) is False]

    def ulimits(self, open_files: int) -> list[dict[str, Any]]:
        limits = {"nofile": open_files}
        if self.name == "podman":  # Its own defaults are above what it may be allowed to set.
            limits["nproc"] = _PODMAN_PROCESSES
        return [{"Name": name, "Soft": value, "Hard": value} for name, value in limits.items()]

    def load(self, image: Image, links: Mapping[str, str]) -> str:
        """The engine's tag for the image's root file system, which is imported with no registry."""

        def add_root(archive: tarfile.TarFile) -> None:
            print(f"Importing the image {image.id} into {self.name}. This happens once.", file=sys.stderr)
            archive.add(image.root, ".", filter=_owned_by_root)
            _add_links(archive, links)

        version = image.id.rpartition("-")[2] + "".join(links).replace("/", "-")
        with locked(image.folder / f".{self.name}.lock", fcntl.LOCK_EX):
            return self._tag_for(version, add_root)

    def _tag_for(self, version: str, fill: Callable[[tarfile.TarFile], None]) -> str:
        repository = "localhost/kernelexec"
        try:
            self.api.inspect_image(f"{repository}:{version}")
        except ImageNotFound:
            # Podman keeps an import that was cut short, so only a whole one is given the tag.
            self.api.tag(self._import(fill), repository, version)
        return f"{repository}:{version}"

    def _import(self, fill: Callable[[tarfile.TarFile], None]) -> str:
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            with tarfile.open(fileobj=file, mode="w", copybufsize=MIB) as archive:  # type: ignore[call-overload]
                fill(archive)
            file.seek(0)
            report = self.api.import_image_from_data(file)
        imported = re.search(r"sha256:([0-9a-f]{64})", report)
        if not imported:
            raise DockerException(report[-500:])
        return imported[1]

    def run_program(self, program: Program) -> tuple[int, str]:
        try:
            container = self._create_for(program)
            try:
                self.api.start(container)
                exit_code = self.api.wait(container, timeout=_PROGRAM_SECONDS)["StatusCode"]
                return exit_code, self.api.logs(container).decode(errors="replace")
            finally:
                self.api.remove_container(container, force=True)
        except ENGINE_ERRORS as error:
            raise SandboxError(f"Cannot create a sandbox: {self.name} says: {error}") from None

    def _create_for(self, program: Program) -> Any:
        return self.api.create_container(
            self._tag_for("empty", _add_links),
            list(program.command),
            user="0:0" if self.is_rootless else f"{os.getuid()}:{os.getgid()}",  # Its files must be the host user's.
            environment={**ENVIRONMENT, **program.env},
            working_dir="/tmp",
            host_config=self.api.create_host_config(
                mounts=binds(program.read_only_paths, read_only=True) + binds(program.writable, read_only=False),
                tmpfs=dict.fromkeys(("/tmp", "/home/user"), "exec,mode=1777"),
                network_mode="host" if program.network else "none",
                ulimits=self.ulimits(_PROGRAM_OPEN_FILES),
                **self.confinement,
            ),
        )

    def is_running(self, container: str) -> bool:
        with ignoring(ENGINE_ERRORS, _log, "inspecting a container"):
            return bool(self.api.inspect_container(container)["State"]["Running"])
        return False

    def cgroup_of(self, container: str) -> Path | None:
        """Its memory cgroup, if the host can see the engine's processes."""
        with ignoring(ENGINE_ERRORS, _log, "finding a container's cgroup"):
            place = places_of(self.api.inspect_container(container)["State"]["Pid"]).get("memory")
            return place if container in str(place) else None
        return None

    def ran_out_of_memory(self, container: str, since: int) -> bool:
        with ignoring(ENGINE_ERRORS, _log, "reading a container's events"):
            until = time.time() + _EVENT_SECONDS
            events = self.api.events(since, until, {"container": container, "event": "oom"}, decode=True)
            with contextlib.closing(events):
                return any(events)
        return False

    def remove(self, container: str) -> None:
        """Return once it has gone."""
        with ignoring(ENGINE_ERRORS, _log, "removing a container, which may be removing itself"):
            self.api.remove_container(container, force=True)
        deadline = time.monotonic() + _REMOVAL_SECONDS
        with ignoring(ENGINE_ERRORS, _log, "waiting for a container to go"):
            while time.monotonic() < deadline and self._exists(container):
                time.sleep(_REMOVAL_POLL_SECONDS)

    def _exists(self, container: str) -> bool:
        try:
            self.api.inspect_container(container)
        except NotFound:
            return False
        return True


def _sweep(address: str, owner: str, socket_folders: str) -> None:
    """For the janitor: a container that never started does not remove itself."""
    api = docker.APIClient(address, version="auto")
    _remove_all_of(owner, api)
    # A container has a folder while it starts. The engine goes on making it, and lists it only afterwards.
    if any(Path(socket_folders).glob("[0-9]*")):
        for _ in range(_LATE_SWEEPS):
            time.sleep(1)
            _remove_all_of(owner, api)


def _remove_all_of(owner: str, api: docker.APIClient) -> None:
    for container in api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"}):
        with ignoring(ENGINE_ERRORS, _log, "removing a container, which may be removing itself"):
            api.remove_container(container["Id"], force=True)


if __name__ == "__main__":
    _sweep(*sys.argv[1:])
