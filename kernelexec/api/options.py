"""The keywords that are not settings, for editors and type checkers."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from kernelexec.api.inputs import Files
from kernelexec.api.portal import OnOutput
from kernelexec.config.keywords import CallKeywords, InterpreterKeywords, StrPath
from kernelexec.execution.toolbox import Hook, Tools


class CallOptions(CallKeywords, total=False):
    """What sets up a call or a session."""

    files: Files | None
    tools: Tools | None
    on_tool_call: Hook | None


class AttachOptions(TypedDict, total=False):
    """What a session is given that cannot be stored with it."""

    env: Mapping[str, str] | None
    tools: Tools | None
    on_tool_call: Hook | None


class MapOptions(CallOptions, total=False):
    """What `map` takes for every cell."""

    stdin: str | bytes | None
    args: Sequence[str] | None
    script: bool | None


class RunOptions(MapOptions, InterpreterKeywords, total=False):
    """What `kernelexec.run` takes."""

    config: StrPath | None
    on_output: OnOutput | None
