"""What the routes share."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.registry import SessionRegistry
from kernelexec.config.settings import SCOPES
from kernelexec.execution.toolbox import Tools
from kernelexec.server import models
from kernelexec.server.file_store import FileStore
from kernelexec.server.metrics import Metrics
from kernelexec.server.policy import tightened


class Service:
    def __init__(
        self, box: AsyncInterpreter, tools: Tools | None, extra_packages: Collection[str], idle_seconds: float
    ) -> None:
        self.box = box
        self.tools = tools
        self.sessions = SessionRegistry(idle_seconds)
        self.files = FileStore(idle_seconds)
        self.metrics = Metrics(self.sessions)
        self._extra_packages = extra_packages
        self._operator_settings = box.offer_now(tools=tools).settings

    def settings_for(self, body: BaseModel) -> dict[str, Any]:
        """The changes that a request gets, if it may have what it asks for."""
        asked = body.model_dump(exclude_none=True, include=set(SCOPES))
        return tightened(self._operator_settings, asked, self._extra_packages)

    def options_for(self, body: models.SandboxWithFiles) -> dict[str, Any]:
        """The keywords for a call or a session."""
        return self.settings_for(body) | {"files": body.uploads(), "tools": self.tools}
