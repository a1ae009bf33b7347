"""Starts the outer sandbox's process. It needs no `Settings`, so that head_start.py can use it before they are read."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelexec.images.program import GUEST_TARGET, guest_command
from kernelexec.sandbox.bubblewrap import arguments, as_root
from kernelexec.sandbox.descriptors import socket_pair
from kernelexec.sandbox.limits.delegation import scope_command
from kernelexec.sandbox.protocol import Template

# Who a root host's sandboxes run as. Neither Debian nor systemd gives this id to anyone.
UNPRIVILEGED_USER = 60999
_SYSTEMD_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


@dataclass(frozen=True)
class OuterPlan:
    """All that an outer sandbox depends on."""

    guest: Path  # In the image's folder.
    template_variables: Mapping[str, str]
    mounts: Mapping[str, Path] = field(default_factory=dict)
    workdir: Path | None = None
    wants_cgroups: bool = True

    @property
    def image_folder(self) -> Path:
        return self.guest.parent

    def request_for(self, template: Template) -> dict[str, Any]:
        command = [*guest_command("template"), json.dumps(template._asdict())]
        return {"do": "template", "command": command, "env": self.template_variables}


class OuterSandbox:
    def __init__(self, plan: OuterPlan) -> None:
        """This blocks."""
        self.plan = plan
        self.user = UNPRIVILEGED_USER if os.geteuid() == 0 else None  # Who it runs as, if not the host's user.
        self.early_templates: dict[Template, socket.socket] = {}
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket_pair()
        with theirs:
            self.process = self._spawn(theirs)

    def _spawn(self, control: socket.socket) -> subprocess.Popen[bytes]:
        plan = self.plan
        scope = scope_command() if plan.wants_cgroups else ()
        is_closed_to_user = any(not path.stat().st_mode & 0o001 for path in plan.image_folder.resolve().parents)
        identity: dict[str, Any] = {}
        if self.user is None:
            command = self._command(plan.image_folder, plan.mounts, plan.workdir)
        elif is_closed_to_user or plan.mounts or plan.workdir or scope:
            command = self._command_through_stage()
        else:
            command = self._command(plan.image_folder, {}, None)
            identity = {"user": self.user, "group": self.user, "extra_groups": []}
        return subprocess.Popen(
            [*scope, *command],
            stdin=control.fileno(),
            stdout=self.output,
            stderr=self.output,
            cwd="/",
            # Only systemd-run needs these. The launcher passes no variable on.
            env={name: os.environ[name] for name in _SYSTEMD_VARIABLES if scope and name in os.environ},
            start_new_session=True,
            **identity,
        )

    def _command(self, image_folder: Path, mounts: Mapping[str, Path], workdir: Path | None) -> list[str]:
        """The folders are as the command will see them."""
        image = {
            "/usr": image_folder / "root/usr",
            "/etc": image_folder / "root/etc",
            GUEST_TARGET: image_folder / self.plan.guest.name,
        }
        on_host = self.plan.image_folder
        bwrap = [word.replace(str(on_host), str(image_folder)) for word in arguments.bwrap(on_host / "root")]
        walls = arguments.outer(image, image_folder / "packages", mounts, workdir)
        return [*bwrap, *walls, *guest_command("launcher", "-S")]

    def _command_through_stage(self) -> list[str]:
        """as_root.py attaches each folder under its number, where the unprivileged user can reach it."""
        folders: list[dict[str, str]] = []

        def staged(path: Path, kind: str) -> Path:
            folders.append({"path": str(path), "kind": kind})
            return Path(as_root.STAGE, str(len(folders) - 1))

        image_folder = staged(self.plan.image_folder, "image")
        mounts = {target: staged(source, "mount") for target, source in self.plan.mounts.items()}
        workdir = staged(self.plan.workdir, "workdir") if self.plan.workdir else None
        command = self._command(image_folder, mounts, workdir)
        job = {"user": self.user, "folders": folders, "command": command}
        return [sys.executable, "-IS", as_root.__file__, json.dumps(job)]

    def close(self) -> None:
        """This blocks, until it has ended."""
        for channel in (self.control, *self.early_templates.values()):
            channel.close()
        self.process.wait()
        self.output.close()
