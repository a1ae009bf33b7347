"""An interpreter over a Ray cluster. It needs the `ray` extra."""

from __future__ import annotations

import logging
from typing import Unpack

import ray

from kernelexec.api.blocking import Interpreter
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.keeping.local import LocalKeeper
from kernelexec.backends.ray.backend import RayBackend
from kernelexec.config import load_settings
from kernelexec.config.keywords import InterpreterKeywords, StrPath
from kernelexec.errors import RemoteError

__all__ = ["connect", "connect_async"]


def connect(
    address: str = "auto", *, config: StrPath | None = None, **settings: Unpack[InterpreterKeywords]
) -> Interpreter:
    """Return an `Interpreter` whose cells run on the nodes of a Ray cluster.

    Args:
        address: The cluster's address. It is not used if Ray is connected already.
        config: A TOML file of settings, read on this machine.
        **settings: As for `Interpreter`. They hold for each node.

    Raises:
        RemoteError: The cluster cannot be joined.
    """
    return Interpreter.over(connect_async(address, config=config, **settings))


def connect_async(
    address: str = "auto", *, config: StrPath | None = None, **settings: Unpack[InterpreterKeywords]
) -> AsyncInterpreter:
    """Return an `AsyncInterpreter` over a Ray cluster. The arguments are those of `connect`."""
    loaded = load_settings(config, **settings)
    if not ray.is_initialized():
        try:
            ray.init(address=address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise RemoteError(f"Cannot join the Ray cluster at {address}: {error}") from None
    return AsyncInterpreter.over(lambda: LocalKeeper(RayBackend(loaded)))
