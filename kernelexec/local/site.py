"""A started runtime with its image: where sandboxes and kernels come from."""

from __future__ import annotations

import asyncio
import contextlib
import re
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..config import Settings
from ..errors import InputError, SandboxError
from ..execution import messages
from ..execution.kernel import Kernel
from ..execution.transcript import Transcript
from ..images.program import guest_command
from ..sandbox import walls
from ..sandbox.choice import Started
from ..sandbox.runtime import Limits, Sandbox, Template
from ..threads import in_thread

if TYPE_CHECKING:
    from ..images.packages import PackageSet

_START_SECONDS = 120
# Variables that a process or a preloaded library reads only as it starts.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|R_|MPL|OMP_|OPENBLAS|MKL_|MALLOC_|GLIBC_|NPY_|NUMEXPR_|PANDAS_|ARROW_|SCIPY_|SKLEARN_|JOBLIB_"
    r"|FONTCONFIG_|XDG_|BASH).*|LANG|LANGUAGE|HOME|TMPDIR|MATPLOTLIBRC"
)


def start_variables(settings: Settings) -> dict[str, str]:
    return {name: value for name, value in settings.env.items() if _READ_AT_START.fullmatch(name)}


@contextlib.contextmanager
def _as_sandbox_error() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise SandboxError(f"Cannot create a sandbox: it was not ready after {_START_SECONDS} s.") from None
    except OSError as error:
        raise SandboxError(f"Cannot create a sandbox: {error}") from None


class Site:
    def __init__(self, started: Started) -> None:
        self.started, self.runtime, self.image = started, started.runtime, started.image
        self.users = 0
        self._package_sets: dict[tuple[str, ...], PackageSet] = {}

    def check_language(self, language: str) -> None:
        if language == "r" and "rpy2" not in self.image.packages:
            raise InputError(
                f"The image {self.image.id} has no R: only python and bash. Use image='standard'."
            )

    async def packages(self, settings: Settings) -> PackageSet | None:
        if settings.packages and settings.packages not in self._package_sets:
            from ..images.packages import open_packages

            found = await in_thread(open_packages, self.image, settings.packages, self.started.run_program)
            self._package_sets[settings.packages] = found
        return self._package_sets.get(settings.packages)

    def record(self, settings: Settings) -> dict[str, Any]:
        installed = self._package_sets.get(settings.packages)
        return {
            "image": self.image.id,
            "runtime": self.started.name,
            "limits": self.runtime.enforcement,
            "packages": list(installed.pins if installed else ()),
        }

    async def create(self, settings: Settings) -> Sandbox:
        packages = await self.packages(settings)
        with _as_sandbox_error():
            async with asyncio.timeout(_START_SECONDS):
                return await self.runtime.create(Limits.of(settings), packages.folder if packages else None)

    async def start_kernel(self, sandbox: Sandbox, template: Template, settings: Settings) -> Kernel:
        token, variables = secrets.token_hex(4), start_variables(settings)
        env = walls.environment(settings.cpus) | variables
        if settings.packages:
            env["PYTHONPATH"] = ":".join(filter(None, (variables.get("PYTHONPATH"), "/opt/packages")))
        request = {
            "language": template.language,
            "token": token,
            "env": env,
            "unforked": bool(variables),
            "command": guest_command("supervisor"),
            **Limits.of(settings)._asdict(),
        }
        transcript = Transcript(settings)
        with _as_sandbox_error():
            async with asyncio.timeout(_START_SECONDS):
                starting = asyncio.ensure_future(sandbox.start_kernel(template, request))
                try:
                    if not messages.session.cache_info().currsize:
                        await in_thread(messages.session)  # A slow import, made while the template starts.
                    kernel = Kernel(await starting, token, transcript)
                finally:
                    starting.cancel()
                try:
                    await kernel.connected.wait()
                    if await kernel.request("kernel_info_request", {}, {}) is None:
                        reason = transcript.log.text()[-2000:] or f"it ended with code {kernel.exit_code}"
                        raise SandboxError(f"The {template.language} kernel did not start: {reason}")
                except BaseException:
                    kernel.close()
                    raise
        return kernel
