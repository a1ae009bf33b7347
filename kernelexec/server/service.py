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
        self.sessions = SessionRegistry(idle_seconds)
        self.files = FileStore(idle_seconds)
        self.metrics = Metrics(self.sessions)
        allowed = (*box.offer_now().settings.allow_packages, *extra_packages)
        self.own_options: dict[str, Any] = {"tools": tools, "allow_packages": allowed}  # For every call and session.
        self._operator_settings = box.offer_now(**self.own_options).settings

    def settings_for(self, body: BaseModel) -> dict[str, Any]:
        """The changes that a request gets, if it may have what it asks for."""
        asked = body.model_dump(exclude_none=True, include=set(SCOPES))
        return tightened(self._operator_settings, asked)

    def options_for(self, body: models.SandboxWithFiles) -> dict[str, Any]:
        """The keywords for a call or a session."""
        return self.settings_for(body) | self.own_options | {"files": body.uploads()}
