"""The interpreter as a tool for a model, on any provider."""

from kernelexec.agents.answers import Answer
from kernelexec.agents.prompts import TIMEOUT_MARKER
from kernelexec.agents.timeouts import raise_for_timeout
from kernelexec.agents.tool import CodeTool

__all__ = ["TIMEOUT_MARKER", "Answer", "CodeTool", "raise_for_timeout"]
