"""The interpreter as a tool for a model, on any provider."""

from .answers import Answer
from .timeouts import raise_for_timeout
from .tool import CodeTool
from .wording import TIMEOUT_MARKER

__all__ = ["TIMEOUT_MARKER", "Answer", "CodeTool", "raise_for_timeout"]
