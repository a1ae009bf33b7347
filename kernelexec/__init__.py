"""A code interpreter for LLM agents: a fresh, sandboxed Jupyter kernel for every call."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .blocking import Interpreter, Session, run
    from .config import Settings
    from .errors import (
        CapacityError,
        CellError,
        CellTimeoutError,
        ClosedError,
        ImageError,
        InputError,
        KernelExecError,
        MissingFileError,
        NotebookError,
        PackageError,
        RemoteError,
        SandboxError,
    )
    from .interpreter import AsyncInterpreter
    from .remote import connect, connect_async
    from .result import Attachment, Chunk, ErrorInfo, Result, Status, ToolCall
    from .session import AsyncSession

__version__ = "0.1.0"
__all__ = [
    "AsyncInterpreter", "AsyncSession", "Attachment", "CapacityError", "CellError", "CellTimeoutError", "Chunk",
    "ClosedError", "ErrorInfo", "ImageError", "InputError", "Interpreter", "KernelExecError", "MissingFileError",
    "NotebookError", "PackageError", "RemoteError", "Result", "SandboxError", "Session", "Settings", "Status",
    "ToolCall", "connect", "connect_async", "run",
]  # fmt: skip

if not TYPE_CHECKING:
    # Names load on first use, so that importing the package, and `--help`, cost next to nothing.
    def __getattr__(name):
        if name == "agents":
            return importlib.import_module(".agents", __name__)
        for module in ("errors", "result", "config", "blocking", "remote") if name in __all__ else ():
            if value := getattr(importlib.import_module(f".{module}", __name__), name, None):
                globals()[name] = value
                return value
        raise AttributeError(f"module 'kernelexec' has no attribute {name!r}")

    def __dir__():
        return __all__
