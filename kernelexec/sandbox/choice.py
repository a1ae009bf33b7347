"""Chooses and starts the runtime for some settings, building the image if need be."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from kernelexec.common.telemetry import span
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.errors import SandboxError
from kernelexec.images.program import Runner
from kernelexec.images.spec import load_spec
from kernelexec.images.store import Image, open_image
from kernelexec.sandbox.bubblewrap.programs import BlockedError, run_program
from kernelexec.sandbox.bubblewrap.runtime import BubblewrapRuntime
from kernelexec.sandbox.protocol import Runtime

_log = logging.getLogger(__name__)
_FALLBACK_ENGINES = ("docker", "podman")


@dataclass(frozen=True)
class StartedRuntime:
    name: str
    runtime: Runtime
    image: Image
    run_program: Runner


class NoEngineError(SandboxError):
    """No container engine answers, or its client is not installed."""


async def start_runtime(settings: Settings) -> StartedRuntime:
    with span("runtime.start"):
        if settings.runtime == "auto":
            started = await _start_any(settings)
        elif settings.runtime == "bubblewrap":
            started = await _start_bubblewrap(settings)
        else:
            started = await _start_engine(settings, settings.runtime)
    _log.info("Started %s with the image %s; limits by %s", started.name, started.image.id, started.runtime.enforcement)
    return started


async def _start_any(settings: Settings) -> StartedRuntime:
    try:
        return await _start_bubblewrap(settings)
    except BlockedError as blocked:
        for name in _FALLBACK_ENGINES:
            _log.info("Retrying: bubblewrap is blocked here, so %s is tried", name)
            try:
                return await _start_engine(settings, name)
            except NoEngineError:
                continue
        raise blocked from None


async def _start_bubblewrap(settings: Settings) -> StartedRuntime:
    image = await _open_image(settings, run_program)
    return StartedRuntime("bubblewrap", await BubblewrapRuntime.start(image, settings), image, run_program)


async def _start_engine(settings: Settings, name: str) -> StartedRuntime:
    try:
        from kernelexec.sandbox.containers.engine import advice, find_engine
        from kernelexec.sandbox.containers.runtime import ContainerRuntime
    except ModuleNotFoundError:
        raise NoEngineError(f"The {name} runtime needs: pip install 'kernelexec[docker]'") from None
    engine = await in_thread(find_engine, name)
    if engine is None:
        raise NoEngineError(f"Cannot create a sandbox: {advice(name)}")
    image = await _open_image(settings, engine.run_program)
    runtime = await in_thread(ContainerRuntime, engine, image, settings)
    return StartedRuntime(name, runtime, image, engine.run_program)


async def _open_image(settings: Settings, run: Runner) -> Image:
    return await in_thread(open_image, load_spec(settings.image), settings.cache_dir, settings.conda_mirror, run)
