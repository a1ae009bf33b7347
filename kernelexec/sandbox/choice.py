"""Chooses and starts the runtime for some settings, building the image if need be."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..config import Settings
from ..errors import SandboxError
from ..images.program import Runner
from ..images.spec import load_spec
from ..images.store import Image, open_image
from ..threads import in_thread
from . import bubblewrap
from .runtime import Runtime


@dataclass(frozen=True)
class Started:
    name: str
    runtime: Runtime
    image: Image
    run_program: Runner


async def start_runtime(settings: Settings) -> Started:
    if settings.runtime not in ("auto", "bubblewrap"):
        return await _start_engine(settings, settings.runtime)
    try:
        run = functools.partial(bubblewrap.run_program, cache=settings.cache_dir)
        image = await _image(settings, run)
        return Started("bubblewrap", await bubblewrap.Bubblewrap.start(image, settings), image, run)
    except bubblewrap.BlockedError as blocked:
        if settings.runtime == "bubblewrap":
            raise
        for name in ("docker", "podman"):
            try:
                return await _start_engine(settings, name)
            except NoEngineError:
                continue
        raise blocked from None


class NoEngineError(SandboxError):
    """No container engine answers, or its client is not installed."""


async def _start_engine(settings: Settings, name: str) -> Started:
    try:
        from . import docker, engine
    except ModuleNotFoundError:
        raise NoEngineError(f"The {name} runtime needs: pip install 'kernelexec[docker]'") from None
    found = await in_thread(engine.find, name)
    if found is None:
        raise NoEngineError(engine.advice(name))
    image = await _image(settings, found.run_program)
    return Started(name, await in_thread(docker.Docker, found, image, settings), image, found.run_program)


async def _image(settings: Settings, run: Runner) -> Image:
    return await in_thread(
        open_image, load_spec(settings.image), settings.cache_dir, settings.conda_mirror, run
    )
