"""Makes sandboxes and kernels on a started runtime."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from kernelexec import __version__
from kernelexec.backends.local.shelves import Sets, Shelf, Shelves
from kernelexec.backends.local.workdir import CellFileSweeper, HostWorkspace
from kernelexec.backends.local.workspace import Workspace
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.telemetry import span
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.config.settings import without_none
from kernelexec.errors import InputError, SandboxError
from kernelexec.execution.kernel import Kernel
from kernelexec.execution.transcript import Transcript
from kernelexec.images.packages import PackageSet, open_packages
from kernelexec.images.program import guest_command
from kernelexec.images.r_packages import open_r_packages
from kernelexec.sandbox.choice import StartedRuntime
from kernelexec.sandbox.environment import kernel_environment, variables_read_at_start
from kernelexec.sandbox.limits.budget import MemoryBudget
from kernelexec.sandbox.protocol import KernelEnds, Limits, Sandbox, Template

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
    def __init__(self, started: StartedRuntime, workdir: Path | None, budget: MemoryBudget) -> None:
        self.budget = budget
        self.runtime = started.runtime
        self.image = started.image
        self._started = started
        self._sign_of_image = str(started.image.root / "usr/bin/bwrap")
        self._package_sets: dict[tuple[str, tuple[str, ...]], PackageSet] = {}  # By language and requirements.
        self.shelves = Shelves(started.image.folder / "packages")
        self._shelves_in_use: dict[Sandbox, Shelf] = {}
        self._sweeper = CellFileSweeper(workdir) if workdir else None

    @property
    def has_lost_its_files(self) -> bool:
        """Someone has deleted the cache, or a part of it."""
        return not (os.path.exists(self._sign_of_image) and os.path.exists(self.image.guest) and self.shelves.exist)

    def check_language(self, name: str) -> None:
        image = self.image
        if LANGUAGES[name].conda_package not in image.packages:
            others = [other.name for other in LANGUAGES.values() if other.conda_package in image.packages]
            raise InputError(
                f"The image {image.id} has no {LANGUAGES[name].title}: only {' and '.join(others)}. "
                "Use image='standard'."
            )

    async def install_packages(self, settings: Settings) -> Sets:
        wanted = {"python": settings.packages, "r": settings.r_packages}
        return {
            language: await self._package_set(language, names, settings) for language, names in wanted.items() if names
        }

    async def _package_set(self, language: str, requirements: tuple[str, ...], settings: Settings) -> PackageSet:
        key = (language, requirements)
        if key not in self._package_sets or not self._package_sets[key].folder.exists():
            with span("packages.install"):
                if language == "r":
                    opening = in_thread(
                        open_r_packages, self.image, requirements, settings.cache_dir, settings.conda_mirror
                    )
                else:
                    opening = in_thread(open_packages, self.image, requirements, self._started.run_program)
                self._package_sets[key] = await opening
        return self._package_sets[key]

    def environment(self, shelf: Shelf) -> dict[str, Any]:
        """For `Result.environment`."""
        versions = {name: self.image.packages.get(package) for name, package in (("python", "python"), ("r", "r-base"))}
        return {
            "image": self.image.id,
            "runtime": self._started.name,
            "limits": self.runtime.enforcement,
            "packages": shelf.pins("python"),
            "r_packages": shelf.pins("r"),
            "versions": {"kernelexec": __version__, **without_none(versions)},
        }

    async def create_sandbox(self, settings: Settings) -> Sandbox:
        sets = await self.install_packages(settings)
        with span("sandbox.create", runtime=self._started.name) as attributes, contextlib.ExitStack() as on_failure:
            async with _starting():
                shelf = self.shelves.new(sets)
                on_failure.callback(shelf.remove)
                sandbox = await self.runtime.create(Limits.of(settings), shelf.mounts)
            on_failure.pop_all()
            attributes["sandbox"] = sandbox.id
        self._shelves_in_use[sandbox] = shelf
        self.budget.open_account(sandbox)
        _log.debug("Sandbox %s was created on %s", sandbox.id, self._started.name)
        return sandbox

    def shelf_of(self, sandbox: Sandbox) -> Shelf:
        return self._shelves_in_use[sandbox]

    def workspace_of(self, sandbox: Sandbox, settings: Settings) -> Workspace:
        if settings.workdir and self._sweeper:
            return HostWorkspace(sandbox.files, settings, settings.workdir, self._sweeper.new_tag())
        return Workspace(sandbox.files, settings)

    async def close_sandbox(self, sandbox: Sandbox) -> None:
        shelf = self._shelves_in_use.pop(sandbox)
        self.budget.account_of(sandbox).is_closing = True
        try:
            await sandbox.close()
        finally:
            self.budget.close_account(sandbox)
        await self.shelves.take_back(shelf)
        _log.debug("Sandbox %s was closed", sandbox.id)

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

    async def start_command(self, sandbox: Sandbox, template: Template, settings: Settings) -> KernelEnds:
        """A process that starts as a kernel does, and then waits for its order."""
        async with _starting():
            return await sandbox.start_kernel(template, _request_for(template, settings, is_command=True))

    async def close(self) -> None:
        await self.runtime.close()
        await in_thread(self.shelves.close)
        if self._sweeper:
            await in_thread(self._sweeper.close)
        self.image.in_use.close()


def _request_for(template: Template, settings: Settings, *, is_command: bool) -> dict[str, Any]:
    return {
        "language": template.language,
        "token": secrets.token_hex(4),
        "env": kernel_environment(settings),
        "unforked": bool(variables_read_at_start(settings)),
        "has_workdir": settings.workdir is not None,
        "command": guest_command("kernels.unforked"),
        "is_command": is_command,
        **Limits.of(settings)._asdict(),
    }


async def _connect(sandbox: Sandbox, template: Template, settings: Settings, transcript: Transcript) -> Kernel:
    request = _request_for(template, settings, is_command=False)
    return Kernel(await sandbox.start_kernel(template, request), request["token"], transcript)


async def _wait_until_ready(kernel: Kernel, template: Template, transcript: Transcript) -> None:
    await kernel.connected.wait()
    if kernel.is_closed:
        reason = transcript.log.text()[-_REASON_CHARACTERS:] or f"it ended with code {kernel.exit_code}"
        raise SandboxError(f"The {template.language} kernel did not start: {reason}")
