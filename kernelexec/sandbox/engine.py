"""A container engine behind the Docker API: finding it, giving it images, and running one program."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound
from docker.types import Mount

from ..errors import SandboxError
from ..images.program import ENVIRONMENT, LINKS, Program
from ..images.store import Image, locked
from .cgroups import own_path

OWNER_LABEL = "kernelexec.owner"
GVISOR = "runsc"
GVISOR_ADVICE = (
    "Register it with `sudo runsc install -- --host-uds=create --network=none`, and restart Docker."
)
EngineErrors = (DockerException, OSError)  # Those of requests are OSErrors.


def _addresses(name: str) -> list[str]:
    per_user = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    variable, sockets = (
        ("CONTAINER_HOST", "podman/podman.sock") if name == "podman" else ("DOCKER_HOST", "docker.sock")
    )
    named = os.environ.get(variable)
    return [named] if named else [f"unix://{per_user}/{sockets}", f"unix:///run/{sockets}"]


def advice(name: str) -> str:
    start = (
        "`systemctl --user start podman.socket`"
        if name == "podman"
        else "Docker, with this user in its group"
    )
    need = f"with the {GVISOR} runtime " if name == "gvisor" else ""
    return (
        f"Cannot create a sandbox: no local engine {need}answers at {' or '.join(_addresses(name))}. "
        f"Start {start}. {GVISOR_ADVICE if name == 'gvisor' else ''}".strip()
    )


def find(name: str) -> Engine | None:
    # Only a local engine will do: it has to see the host's folders and sockets.
    for address in (address for address in _addresses(name) if address.startswith("unix://")):
        with contextlib.suppress(*EngineErrors):
            api = docker.APIClient(address, version="auto", timeout=600, max_pool_size=32)
            info = api.info()
            if name != "gvisor" or GVISOR in info.get("Runtimes", ()):
                return Engine(name, address, api, info)
            api.close()
    return None


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    if entry.name in ("./work", "./tmp", "./home/user", "./run"):
        entry.mode = 0o1777  # runc gives a tmpfs the mode of the folder beneath it.
    entry.mtime = int(entry.mtime)  # A fraction would cost each file an extra header.
    return entry


def binds(paths: Mapping[str, Path], *, read_only: bool) -> list[Mount]:
    return [Mount(target, str(source), type="bind", read_only=read_only) for target, source in paths.items()]


class Engine:
    def __init__(self, name: str, address: str, api: Any, info: dict[str, Any]) -> None:
        self.name, self.address, self.api, self.info = name, address, api, info
        self.confined: dict[str, Any] = {
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
        }
        if name == "podman" and info.get("CgroupDriver") == "cgroupfs" and (parent := own_path()):
            self.confined["cgroup_parent"] = parent

    def ulimits(self, open_files: int) -> list[dict[str, Any]]:
        limits = {"nofile": open_files}
        if self.name == "podman":  # Its own defaults are above what it may be allowed to set.
            limits["nproc"] = 16384  # For all containers together. Each has a cgroup for its own.
        return [{"Name": name, "Soft": value, "Hard": value} for name, value in limits.items()]

    def _import(self, tag: str, fill: Any) -> str:
        try:
            self.api.inspect_image(tag)
        except ImageNotFound:
            with tempfile.TemporaryFile(dir="/var/tmp") as file:
                with tarfile.open(fileobj=file, mode="w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
                    fill(archive)
                file.seek(0)
                # Podman keeps an import that was cut short, so only a whole one is given the tag.
                report = self.api.import_image_from_data(file)
            if not (imported := re.search(r"sha256:([0-9a-f]{64})", report)):
                raise DockerException(report[-500:]) from None
            self.api.tag(imported[1], *tag.split(":"))
        return tag

    def load(self, image: Image) -> str:
        """The engine's tag for the image's root file system, which is imported with no registry."""

        def fill(archive: tarfile.TarFile) -> None:
            print(f"Importing the image {image.id} into {self.name}. This happens once.", file=sys.stderr)
            archive.add(image.root, ".", filter=_owned_by_root)

        with locked(image.folder / f".{self.name}.lock", fcntl.LOCK_EX):
            return self._import(f"localhost/kernelexec:{image.id[-12:]}", fill)

    def run_program(self, program: Program) -> tuple[int, str]:
        def fill(archive: tarfile.TarFile) -> None:
            for name, target in LINKS.items():
                link = tarfile.TarInfo(name[1:])
                link.type, link.linkname = tarfile.SYMTYPE, target
                archive.addfile(link)

        readable = {"/usr": program.root / "usr", "/etc": program.root / "etc", **program.readable}
        readable = {target: source for target, source in readable.items() if target not in program.writable}
        # Its files must belong to the host's user, who is root inside a rootless engine's containers.
        rootless = any("rootless" in option for option in self.info.get("SecurityOptions", ()))
        try:
            container = self.api.create_container(
                self._import("localhost/kernelexec:empty", fill),
                list(program.command),
                user="0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
                environment={**ENVIRONMENT, **program.env},
                working_dir="/tmp",
                host_config=self.api.create_host_config(
                    mounts=binds(readable, read_only=True) + binds(program.writable, read_only=False),
                    tmpfs=dict.fromkeys(("/tmp", "/home/user"), "exec,mode=1777"),
                    network_mode="host" if program.network else "none",
                    ulimits=self.ulimits(1024),
                    **self.confined,
                ),
            )
            try:
                self.api.start(container)
                return self.api.wait(container, timeout=3600)["StatusCode"], self.api.logs(container).decode(
                    errors="replace"
                )
            finally:
                self.api.remove_container(container, force=True)
        except EngineErrors as error:
            raise SandboxError(f"Cannot create a sandbox: {self.name} says: {error}") from None


def _sweep(address: str, owner: str) -> None:
    """For the janitor: a container that never started does not remove itself."""
    api = docker.APIClient(address, version="auto")
    for container in api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"}):
        with contextlib.suppress(*EngineErrors):
            api.remove_container(container["Id"], force=True)


if __name__ == "__main__":
    _sweep(*sys.argv[1:])
