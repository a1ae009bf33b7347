"""The host's side of the outer sandbox, in which guest/launcher.py starts templates and makes sandboxes."""

from __future__ import annotations

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import SandboxError
from kernelexec.images.program import GUEST_TARGET, guest_command
from kernelexec.images.store import Image
from kernelexec.sandbox.bubblewrap import arguments, as_root
from kernelexec.sandbox.bubblewrap.programs import failure_from
from kernelexec.sandbox.bubblewrap.templates import RunningTemplate
from kernelexec.sandbox.descriptors import has_hung_up, receive, send, socket_pair
from kernelexec.sandbox.environment import base_environment
from kernelexec.sandbox.limits.hierarchy import scope_command
from kernelexec.sandbox.protocol import Template
from kernelexec.sandbox.workdir import inner_mounts

_log = logging.getLogger(__name__)
# Who a root host's sandboxes run as. Neither Debian nor systemd gives this id to anyone.
UNPRIVILEGED_USER = 60999
_SYSTEMD_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_REASON_BYTES = 4000


class Launcher:
    def __init__(self, image: Image, settings: Settings) -> None:
        """This blocks. Use `start`."""
        self.settings = settings
        self.user = UNPRIVILEGED_USER if os.geteuid() == 0 else None  # Who it runs as, if not the host's user.
        self.packages_folder = image.folder / "packages"
        self.workdir_mounts = inner_mounts(settings) if settings.workdir else None
        self.template_variables = base_environment(settings.cpus)
        self._image = image
        self._templates: dict[Template, RunningTemplate] = {}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket_pair()
        with theirs:
            self._process = self._spawn(theirs)

    @classmethod
    async def start(cls, image: Image, settings: Settings) -> Launcher:
        try:
            self = await in_thread(cls, image, settings)
        except OSError as error:
            need = f" Root must be able to become the user id {UNPRIVILEGED_USER}." if os.geteuid() == 0 else ""
            raise SandboxError(f"Cannot create a sandbox: bwrap did not start ({error}).{need}") from None
        try:
            await receive(self._control)
        except OSError:
            await in_thread(self._process.wait)
            failure = self.failure()
            await self.close()
            raise failure from None
        return self

    def _spawn(self, control: socket.socket) -> subprocess.Popen[bytes]:
        scope = scope_command() if self.settings.cgroups else ()
        is_closed_to_user = any(not path.stat().st_mode & 0o001 for path in self._image.folder.resolve().parents)
        identity: dict[str, Any] = {}
        if self.user is None:
            command = self._command(self._image.folder, self.settings.mounts, self.settings.workdir)
        elif is_closed_to_user or self.settings.mounts or self.settings.workdir or scope:
            command = self._command_through_stage()
        else:
            command = self._command(self._image.folder, {}, None)
            identity = {"user": self.user, "group": self.user, "extra_groups": []}
        return subprocess.Popen(
            [*scope, *command],
            stdin=control.fileno(),
            stdout=self._output,
            stderr=self._output,
            cwd="/",
            # Only systemd-run needs these. The launcher passes no variable on.
            env={name: os.environ[name] for name in _SYSTEMD_VARIABLES if scope and name in os.environ},
            start_new_session=True,
            **identity,
        )

    def _command(self, image_folder: Path, mounts: dict[str, Path], workdir: Path | None) -> list[str]:
        """The folders are as the command will see them."""
        image = {
            "/usr": image_folder / "root/usr",
            "/etc": image_folder / "root/etc",
            GUEST_TARGET: image_folder / self._image.guest.name,
        }
        bwrap = [word.replace(str(self._image.folder), str(image_folder)) for word in arguments.bwrap(self._image.root)]
        walls = arguments.outer(image, image_folder / "packages", mounts, workdir)
        return [*bwrap, *walls, *guest_command("launcher", "-S")]

    def _command_through_stage(self) -> list[str]:
        """as_root.py attaches each folder under its number, where the unprivileged user can reach it."""
        folders: list[dict[str, str]] = []

        def staged(path: Path, kind: str) -> Path:
            folders.append({"path": str(path), "kind": kind})
            return Path(as_root.STAGE, str(len(folders) - 1))

        image_folder = staged(self._image.folder, "image")
        mounts = {target: staged(source, "mount") for target, source in self.settings.mounts.items()}
        workdir = staged(self.settings.workdir, "workdir") if self.settings.workdir else None
        command = self._command(image_folder, mounts, workdir)
        job = {"user": self.user, "folders": folders, "command": command}
        return [sys.executable, "-IS", as_root.__file__, json.dumps(job)]

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return not has_hung_up(self._control)

    def failure(self) -> SandboxError:
        """From the end of what the launcher and the templates have written."""
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), _REASON_BYTES, max(0, size - _REASON_BYTES))
        return failure_from(text.decode(errors="replace"))

    def is_warm(self, template: Template) -> bool:
        return template in self._templates and self._templates[template].is_ready

    async def template(self, template: Template) -> RunningTemplate:
        """It takes requests even while it is starting."""
        if template in self._templates:
            if self._templates[template].is_alive:
                return self._templates[template]
            _log.info("Retrying: a %s template had died, and is started again", template.language)
        channel, theirs = socket_pair()
        running = self._templates[template] = RunningTemplate(channel)
        request = {
            "do": "template",
            "command": [*guest_command("template"), json.dumps(template._asdict())],
            "env": self.template_variables,
        }
        with theirs:
            await send(self._control, request, [theirs.fileno()])
        return running

    async def ask(self, request: dict[str, Any], reply: tuple[socket.socket, socket.socket], *more: int) -> list[int]:
        """Send a request with the far end of `reply`, and return the descriptors that answer it."""
        ours, theirs = reply
        with theirs:
            await send(self._control, request, [theirs.fileno(), *more])
        return await receive(ours)

    def stop(self) -> None:
        """Everything inside ends with the launcher."""
        with ignoring(OSError, _log, "stopping the launcher"):
            self._control.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self._control.close()
        for template in self._templates.values():
            template.close()
        await in_thread(self._process.wait)
        self._output.close()
