"""The interpreter's interface over a Ray cluster, with one interpreter on each node."""

from __future__ import annotations

import logging
import os
from typing import Any

import ray

from ..blocking import Interpreter
from ..config import load_settings
from ..errors import RemoteError
from ..interpreter import AsyncInterpreter
from .backend import ClusterBackend

__all__ = ["connect", "connect_async"]


def connect_async(
    address: str = "auto", *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> AsyncInterpreter:
    """An interpreter over the cluster at `address`, or the one that Ray is connected to. Settings hold per node."""
    loaded = load_settings(config, **settings)
    if not ray.is_initialized():
        try:
            ray.init(address=address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise RemoteError(f"Cannot join the Ray cluster at {address}: {error}") from None
    return AsyncInterpreter.over(lambda: ClusterBackend(loaded))


def connect(address: str = "auto", **settings: Any) -> Interpreter:
    """The blocking twin of `connect_async`."""
    return Interpreter.over(connect_async(address, **settings))
