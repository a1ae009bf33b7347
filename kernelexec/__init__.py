"""A code interpreter for LLM agents: a fresh, sandboxed Jupyter kernel for every call.

Start with `run` for one cell, `Interpreter` for many, or `connect` for a server.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelexec.api.blocking import Interpreter, Session, run
    from kernelexec.api.connecting import connect, connect_async
    from kernelexec.api.interpreter import AsyncInterpreter
    from kernelexec.api.keeping.base import SessionInfo
    from kernelexec.api.session import AsyncSession
    from kernelexec.backends.protocol import Offer
    from kernelexec.config import Settings
    from kernelexec.errors import (
        CapacityError,
        ClosedError,
        ImageError,
        InputError,
        KernelExecError,
        MissingFileError,
        NotebookError,
        PackageError,
        RemoteError,
        SandboxError,
        SnapshotError,
    )
    from kernelexec.result import (
        Attachment,
        CellError,
        CellTimeoutError,
        Chunk,
        ErrorInfo,
        Lost,
        Result,
        Status,
        Table,
        ToolCall,
    )
    from kernelexec.snapshots.reports import Snapshot

__version__ = "0.1.0"
__all__ = [
    "AsyncInterpreter", "AsyncSession", "Attachment", "CapacityError", "CellError", "CellTimeoutError", "Chunk",
    "ClosedError", "ErrorInfo", "ImageError", "InputError", "Interpreter", "KernelExecError", "Lost",
    "MissingFileError", "NotebookError", "Offer", "PackageError", "RemoteError", "Result", "SandboxError", "Session",
    "SessionInfo", "Settings", "Snapshot", "SnapshotError", "Status", "Table", "ToolCall", "connect", "connect_async",
    "run",
]  # fmt: skip
_HOMES = (
    "errors",
    "result",
    "snapshots.reports",
    "config",
    "backends.protocol",
    "api.keeping.base",
    "api.blocking",
    "api.connecting",
)  # The quickest to import first.

if not TYPE_CHECKING:
    # Names load on first use, so that importing the package, and `--help`, cost next to nothing.
    def __getattr__(name):
        if name == "agents":
            return importlib.import_module("kernelexec.agents")
        for home in _HOMES if name in __all__ else ():
            names = vars(importlib.import_module(f"kernelexec.{home}"))
            if name in names:
                globals()[name] = names[name]
                return names[name]
        raise AttributeError(f"module 'kernelexec' has no attribute {name!r}")

    def __dir__():
        return __all__
