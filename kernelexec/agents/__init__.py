"""The interpreter as a tool for a model, on any provider."""

from .timeouts import TIMEOUT_MARKER, raise_for_timeout
from .tool import CodeTool

__all__ = ["TIMEOUT_MARKER", "CodeTool", "raise_for_timeout"]
