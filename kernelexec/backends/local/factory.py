"""Makes sandboxes and kernels on a started runtime."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.telemetry import span
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import InputError, SandboxError
from kernelexec.execution import messages
from kernelexec.execution.kernel import Kernel
from kernelexec.execution.transcript import Transcript
from kernelexec.images.packages import PackageSet, open_packages
from kernelexec.images.program import guest_command
from kernelexec.sandbox.choice import StartedRuntime
from kernelexec.sandbox.environment import kernel_environment, variables_read_at_start
from kernelexec.sandbox.protocol import Limits, Sandbox, Template

_log = logging.getLogger(__name__)
_START_SECONDS = 120
_REASON_CHARACTERS = 2000


@contextlib.asynccontextmanager
async def _starting() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_START_SECONDS):
            yield
    except TimeoutError:
        raise SandboxError(f"Cannot create a sandbox: it was not ready after {_START_SECONDS} s.") from None
    except OSError as error:
        raise SandboxError(f"Cannot create a sandbox: {error}") from None


class SandboxFactory:
    def __init__(self, started: StartedRuntime) -> None:
        self.runtime = started.runtime
        self._started = started
        self._package_sets: dict[tuple[str, ...], PackageSet] = {}

    def check_language(self, name: str) -> None:
        image = self._started.image
        if LANGUAGES[name].conda_package not in image.packages:
            others = [other.name for other in LANGUAGES.values() if other.conda_package in image.packages]
            raise InputError(
                f"The image {image.id} has no {LANGUAGES[name].title}: only {' and '.join(others)}. "
                "Use image='standard'."
            )

    async def install_packages(self, settings: Settings) -> PackageSet | None:
        if settings.packages and settings.packages not in self._package_sets:
            with span("packages.install"):
                self._package_sets[settings.packages] = await in_thread(
                    open_packages, self._started.image, settings.packages, self._started.run_program
                )
        return self._package_sets.get(settings.packages)

    def environment(self, settings: Settings) -> dict[str, Any]:
        """For `Result.environment`."""
        installed = self._package_sets.get(settings.packages)
        return {
            "image": self._started.image.id,
            "runtime": self._started.name,
            "limits": self.runtime.enforcement,
            "packages": list(installed.pins if installed else ()),
        }

    async def create_sandbox(self, settings: Settings) -> Sandbox:
        packages = await self.install_packages(settings)
        with span("sandbox.create", runtime=self._started.name) as attributes:
            async with _starting():
                sandbox = await self.runtime.create(Limits.of(settings), packages.folder if packages else None)
            attributes["sandbox"] = sandbox.id
        _log.debug("Sandbox %s was created on %s", sandbox.id, self._started.name)
        return sandbox

    async def start_kernel(self, sandbox: Sandbox, template: Template, settings: Settings) -> Kernel:
        transcript = Transcript(settings)
        with span("kernel.start", sandbox=sandbox.id, language=template.language):
            async with _starting():
                kernel = await _connect(sandbox, template, settings, transcript)
                try:
                    await _wait_until_ready(kernel, template, transcript)
                except BaseException:
                    kernel.close()
                    raise
        _log.debug(
            "Sandbox %s has a %s kernel, with %d libraries preloaded",
            sandbox.id,
            template.language,
            len(template.libraries),
        )
        return kernel

    async def close(self) -> None:
        await self.runtime.close()
        self._started.image.in_use.close()


async def _connect(sandbox: Sandbox, template: Template, settings: Settings, transcript: Transcript) -> Kernel:
    token = secrets.token_hex(4)
    request = {
        "language": template.language,
        "token": token,
        "env": kernel_environment(settings),
        "unforked": bool(variables_read_at_start(settings)),
        "command": guest_command("kernels.unforked"),
        **Limits.of(settings)._asdict(),
    }
    starting = asyncio.ensure_future(sandbox.start_kernel(template, request))
    try:
        await messages.load()  # A slow import, made while the template starts.
        return Kernel(await starting, token, transcript)
    finally:
        starting.cancel()


async def _wait_until_ready(kernel: Kernel, template: Template, transcript: Transcript) -> None:
    await kernel.connected.wait()
    if await kernel.request("kernel_info_request") is None:
        reason = transcript.log.text()[-_REASON_CHARACTERS:] or f"it ended with code {kernel.exit_code}"
        raise SandboxError(f"The {template.language} kernel did not start: {reason}")
