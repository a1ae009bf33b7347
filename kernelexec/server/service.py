"""One tenant's view of the server, which is all that its requests can reach."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.keeping.local import LocalKeeper
from kernelexec.api.portal import OnOutput
from kernelexec.api.session import AsyncSession, run_in_session
from kernelexec.common.languages import LANGUAGES, Language, find_language
from kernelexec.config.settings import SCOPES
from kernelexec.execution.source import Source
from kernelexec.execution.toolbox import Tools
from kernelexec.result import Result
from kernelexec.server import models
from kernelexec.server.file_store import FileStore
from kernelexec.server.metrics import Metrics
from kernelexec.server.policy import OperatorPolicy, tightened
from kernelexec.server.tenants import Tenant

SERVICE_KEY = "kernelexec.service"  # In a request's scope.
_TRANSFERS_AT_ONCE = 4


class Service:
    def __init__(
        self,
        box: AsyncInterpreter,
        tenant: Tenant,
        metrics: Metrics,
        *,
        state_dir: Path | None,
        tools: Tools | None,
        extra_packages: Collection[str],
        idle_seconds: float,
    ) -> None:
        self.tenant = tenant
        self.metrics = metrics
        self.state_dir = state_dir
        self.idle_seconds = idle_seconds
        self.files = FileStore(idle_seconds)
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)  # Of snapshots, each of which takes a temporary file.
        offer = box.offer_now()
        allowed = (*offer.settings.allow_packages, *extra_packages)
        self.own_options: dict[str, Any] = {"tools": tools, "allow_packages": allowed}  # For every call and session.
        self.operator_settings = box.offer_now(**self.own_options).settings
        self.languages = offer.languages
        self._chosen_settings = offer.settings.model_fields_set
        own_settings = tenant.quotas | {"state_dir": state_dir, "idle_timeout": idle_seconds}
        policy = OperatorPolicy(self.operator_settings)
        self.box = AsyncInterpreter.over(lambda: box.keeper.share(own_settings, policy))
        if isinstance(self.box.keeper, LocalKeeper):
            metrics.keepers.append(self.box.keeper)

    def settings_for(self, body: BaseModel) -> dict[str, Any]:
        """The changes that a request gets, if it may have what it asks for."""
        return self.changes_within_ceilings(body.model_dump(exclude_none=True, include=set(SCOPES)))

    def changes_within_ceilings(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        return tightened(self.operator_settings, asked)

    def options_within_ceilings(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for a call or session of another protocol."""
        return self.changes_within_ceilings(asked) | self.own_options

    def served_language(self, name: str) -> Language | None:
        language = find_language(name)
        return language if language and language.name in self.languages else None

    @property
    def language_titles(self) -> str:
        return ", ".join(LANGUAGES[name].title for name in self.languages)

    @property
    def keeper(self) -> LocalKeeper:
        """The other protocols are served only where there is one."""
        assert isinstance(self.box.keeper, LocalKeeper)
        return self.box.keeper

    @property
    def longest_cell_seconds(self) -> float:
        return self.operator_settings.timeout or self.operator_settings.max_timeout

    def limit_or(self, name: str, default: int) -> int:
        """The operator's value for a setting, or else a default that suits a protocol better than the usual one."""
        return int(getattr(self.operator_settings, name)) if name in self._chosen_settings else default

    def folder_for(self, name: str) -> Path | None:
        return self.state_dir / name if self.state_dir else None

    def options_for(self, body: models.SandboxWithFiles) -> dict[str, Any]:
        """The keywords for a call or a session."""
        return self.settings_for(body) | self.own_options | {"files": body.uploads()}

    async def run_cell(
        self, session: AsyncSession, source: Source, on_output: OnOutput | None = None, **changes: Any
    ) -> Result:
        """For the other protocols, whose `source` has extras."""
        return await self.metrics.watch(run_in_session(session, source, changes, on_output))

    def session(self, session_id: str, env: dict[str, str] | None = None) -> AsyncSession:
        """It is found on first use."""
        return self.box.attach(session_id, tools=self.own_options["tools"], env=env)


async def _service_of(request: Request) -> Service:
    service: Service = request.scope[SERVICE_KEY]
    return service


TenantService = Annotated[Service, Depends(_service_of)]  # For a route's parameter.
