"""The host's side of the outer sandbox, in which guest/launcher.py starts templates and makes sandboxes."""

from __future__ import annotations

import io
import logging
import os
import socket
from typing import Any

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import SandboxError
from kernelexec.images.store import Image
from kernelexec.sandbox.bubblewrap import head_start
from kernelexec.sandbox.bubblewrap.outer import UNPRIVILEGED_USER, OuterPlan, OuterSandbox
from kernelexec.sandbox.bubblewrap.programs import failure_from
from kernelexec.sandbox.bubblewrap.requests import receive, send
from kernelexec.sandbox.bubblewrap.templates import RunningTemplate
from kernelexec.sandbox.descriptors import file_of, has_hung_up, socket_pair
from kernelexec.sandbox.environment import base_environment
from kernelexec.sandbox.pending_kill import has_been_killed
from kernelexec.sandbox.protocol import Template
from kernelexec.sandbox.workdir import inner_mounts

_log = logging.getLogger(__name__)
_REASON_BYTES = 4000


class Launcher:
    def __init__(self, outer: OuterSandbox, workdir_mounts: dict[str, bool] | None) -> None:
        self.user = outer.user
        self.packages_folder = outer.plan.image_folder / "packages"
        self.workdir_mounts = workdir_mounts
        self.template_variables = outer.plan.template_variables
        self._outer = outer
        self._control = outer.control
        self._status: io.FileIO | None = None
        self._templates = {template: RunningTemplate(channel) for template, channel in outer.early_templates.items()}

    @classmethod
    async def start(cls, image: Image, settings: Settings) -> Launcher:
        plan = OuterPlan(
            image.guest, base_environment(settings.cpus), settings.mounts, settings.workdir, settings.cgroups
        )
        try:
            workdir_mounts = await in_thread(inner_mounts, settings) if settings.workdir else None
            self = cls(await in_thread(head_start.adopt_or_start, plan), workdir_mounts)
        except OSError as error:
            need = f" Root must be able to become the user id {UNPRIVILEGED_USER}." if os.geteuid() == 0 else ""
            raise SandboxError(f"Cannot create a sandbox: bwrap did not start ({error}).{need}") from None
        try:
            (status,) = await receive(self._control)
        except OSError:
            await in_thread(self._outer.process.wait)
            failure = self.failure()
            await self.close()
            raise failure from None
        self._status = file_of(status)
        return self

    @property
    def pid(self) -> int:
        return self._outer.process.pid

    @property
    def is_alive(self) -> bool:
        assert self._status
        return not (has_hung_up(self._control) or has_been_killed(self._status))

    def failure(self) -> SandboxError:
        """From the end of what the launcher and the templates have written."""
        size = os.fstat(self._outer.output.fileno()).st_size
        text = os.pread(self._outer.output.fileno(), _REASON_BYTES, max(0, size - _REASON_BYTES))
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
        with theirs:
            await send(self._control, self._outer.plan.request_for(template), [theirs.fileno()])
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
        if self._status:
            self._status.close()
        for template in self._templates.values():
            template.close()
        await in_thread(self._outer.close)
