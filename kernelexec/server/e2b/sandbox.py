"""One sandbox: its tokens, its contexts, and the work that is under way in it."""

from __future__ import annotations

import asyncio
import datetime
import hmac
import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from kernelexec.api.session import AsyncSession
from kernelexec.common.sizes import MIB
from kernelexec.errors import CapacityError, ClosedError, InputError
from kernelexec.server.e2b.models import HOME, Context, SandboxRecord
from kernelexec.server.e2b.processes import Processes
from kernelexec.server.service import Service
from kernelexec.server.streaming import RunningCell

SANDBOX_KEY = "kernelexec.e2b_sandbox"  # In the scope of a request to a sandbox.
# Clients switch features on by this. It gives them raw uploads, and no metadata on files.
_ENVD_VERSION = "0.5.7"
_MOST_CONTEXTS = 64


def not_found(sandbox_id: str) -> str:
    """The SDKs look for these words."""
    return f"The sandbox {sandbox_id:.100} was not found. It has reached its timeout, or was asked to pause or end."


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


class Sandbox:
    def __init__(self, service: Service, record: SandboxRecord, save: Callable[[SandboxRecord], None]) -> None:
        self.service = service
        self.record = record
        self.processes = Processes(service, record.id)
        self.cells: set[RunningCell] = set()
        self.is_gone = False
        self.has_new_counts = False  # Of executions. They are not worth a write for each cell.
        self.timer: asyncio.TimerHandle | None = None
        self.changing = asyncio.Lock()  # Held while it is paused or resumed.
        self._save = save

    def save(self) -> None:
        if not self.is_gone:
            self._save(self.record)

    @property
    def session(self) -> AsyncSession:
        return self.service.session(self.record.id)

    @property
    def is_running(self) -> bool:
        return not self.is_gone and self.record.paused_at is None

    def token(self, purpose: str) -> str:
        """It is stored nowhere, and changes with the tenant's own."""
        message = f"{purpose}:{self.record.id}:{self.record.salt}"
        return hmac.new(self.service.tenant.token.encode(), message.encode(), "sha256").hexdigest()

    def stop_work(self) -> None:
        for cell in self.cells:
            cell.end_with(ClosedError(not_found(self.record.id)))
        self.processes.stop(ClosedError(not_found(self.record.id)))

    def language_named(self, name: str | None) -> str:
        language = self.service.served_language(name or "python")
        if language is None:
            titles = self.service.language_titles
            raise InputError(f"kernelexec does not support the language {name!r:.50}. It runs {titles}.")
        return language.name

    def context(self, context_id: str) -> Context:
        if context_id not in self.record.contexts:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"Context {context_id:.100} not found")
        return self.record.contexts[context_id]

    def default_context(self, language: str) -> str:
        for context_id, context in self.record.contexts.items():
            if context.is_default and context.language == language:
                return context_id
        return self.add_context(Context(language=language, folder=HOME, is_default=True))

    def add_context(self, context: Context) -> str:
        if len(self.record.contexts) >= _MOST_CONTEXTS and not context.is_default:
            raise CapacityError(f"A sandbox can have {_MOST_CONTEXTS} contexts. Remove one.")
        context_id = str(uuid.uuid4())
        self.record.contexts[context_id] = context
        self.save()
        return context_id

    def _identity(self) -> dict[str, Any]:
        record = self.record
        names = {"sandboxID": record.id, "templateID": record.template, "clientID": "kernelexec"}
        return names | {"envdVersion": _ENVD_VERSION, "cpuCount": record.cpus, "memoryMB": record.memory // MIB}

    def access(self, connection: HTTPConnection) -> dict[str, Any]:
        """With no domain, an older SDK would send its cells to E2B's own."""
        domain = connection.headers.get("host", "").removeprefix("api.") or "localhost"
        tokens = {"envdAccessToken": self.token("access"), "trafficAccessToken": self.token("traffic")}
        return self._identity() | tokens | {"domain": domain}

    def describe(self) -> dict[str, Any]:
        record = self.record
        return self._identity() | {
            "startedAt": timestamp(record.started_at),
            "endAt": timestamp(record.paused_at or record.ends_at),
            "diskSizeMB": record.disk // MIB,
            "state": "running" if self.is_running else "paused",
            "metadata": record.metadata,
            "pausedRetentionSeconds": record.paused_retention,
            "expiresAt": None if self.is_running else timestamp(record.ends_at),
            "allowInternetAccess": record.has_network,
            "lifecycle": {
                "autoResume": record.resumes_on_use,
                "onTimeout": "pause" if record.pauses_at_end else "kill",
            },
            "volumeMounts": [],
        }


def sandbox_of(connection: HTTPConnection) -> Sandbox:
    sandbox: Sandbox = connection.scope[SANDBOX_KEY]
    return sandbox
