"""One tenant's kernels."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.tasks import seen_out
from kernelexec.errors import ClosedError
from kernelexec.server.jupyter.kernel import Kernel
from kernelexec.server.jupyter.requests import KernelRecord
from kernelexec.server.records import Records
from kernelexec.server.service import Service

# A gateway's client sends these for its own machine. They would only be taken for secrets.
_GATEWAY_VARIABLES = ("KERNEL_USERNAME", "KERNEL_WORKING_DIR", "KERNEL_LAUNCH_TIMEOUT")
_FEWEST_TO_PRUNE = 256


class Kernels:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._records = Records(KernelRecord, service.folder_for("jupyter"))
        self._by_id = {record.id: Kernel(service, record) for record in self._records}
        self._prune_at = _FEWEST_TO_PRUNE

    @property
    def default_name(self) -> str:
        return LANGUAGES[self._service.operator_settings.language].notebook.kernelspec

    def specs(self) -> dict[str, dict[str, Any]]:
        specs = {}
        for language in map(LANGUAGES.__getitem__, self._service.languages):
            spec = {
                "argv": [],
                "env": {},
                "display_name": f"{language.title} (kernelexec)",
                "language": language.notebook.language_info["name"],
                "interrupt_mode": "message",
                "metadata": {"debugger": False},
            }
            specs[language.notebook.kernelspec] = {"name": language.notebook.kernelspec, "spec": spec, "resources": {}}
        return specs

    async def start(self, name: str | None, env: dict[str, str]) -> Kernel:
        language = self._service.served_language(name or self.default_name)
        if language is None:
            message = f"No such kernel named {name!s:.100}. This server has {', '.join(self.specs())}."
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        if len(self._by_id) >= self._prune_at:
            await self.all()
        variables = {variable: value for variable, value in env.items() if variable not in _GATEWAY_VARIABLES}
        session_id = await self._open_session(language.name, variables)
        kernelspec = language.notebook.kernelspec
        record = KernelRecord(id=str(uuid.uuid4()), name=kernelspec, language=language.name, session_id=session_id)
        self._records.save(record)
        self._by_id[record.id] = Kernel(self._service, record)
        return self._by_id[record.id]

    async def _open_session(self, language: str, env: dict[str, str]) -> str:
        options = self._service.options_within_ceilings({"language": language, "env": env})
        return (await self._service.box.session(**options)).id

    def find(self, kernel_id: str) -> Kernel:
        record = None if kernel_id in self._by_id else self._records.load(kernel_id)  # Another server may have made it.
        if record:
            self._by_id[kernel_id] = Kernel(self._service, record)
        if kernel_id not in self._by_id:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"Kernel does not exist: {kernel_id:.100}")
        return self._by_id[kernel_id]

    async def find_alive(self, kernel_id: str) -> Kernel:
        with contextlib.suppress(ClosedError):
            kernel = self.find(kernel_id)
            await self._service.session(kernel.record.session_id)
            return kernel
        await self._forget(kernel)
        return self.find(kernel_id)

    async def all(self) -> list[Kernel]:
        """Those whose sessions have expired are forgotten."""
        known = list(self._by_id.values())
        sessions = set(await self._service.box.sessions())
        for kernel in known:
            if kernel.record.session_id not in sessions:
                await self._forget(kernel)
        self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(self._by_id))
        return list(self._by_id.values())

    async def interrupt(self, kernel: Kernel) -> None:
        await self._service.session(kernel.record.session_id).interrupt()

    async def restart(self, kernel: Kernel) -> None:
        """The files stay, if the sandbox is still there."""
        record = kernel.record
        kernel.stop_working()
        with kernel.holding_requests():
            try:
                await self._service.session(record.session_id).reset()
            except ClosedError:
                await self._service.session(record.session_id).close()
                record.session_id = await self._open_session(record.language, {})
            if self._by_id.get(record.id) is not kernel:
                await self._service.session(record.session_id).close()
                raise ClosedError("The kernel was deleted as it restarted.")
            record.execution_count = 0
            self._records.save(record)
            await kernel.announce("starting")
            await kernel.announce("idle")

    async def end(self, kernel: Kernel) -> None:
        await seen_out(self._end(kernel))

    async def _end(self, kernel: Kernel) -> None:
        await asyncio.gather(self._forget(kernel), self._service.session(kernel.record.session_id).close())

    async def _forget(self, kernel: Kernel) -> None:
        self._by_id.pop(kernel.record.id, None)
        self._records.remove(kernel.record.id)
        kernel.stop_working()
        await kernel.clients.close()

    def stop(self) -> None:
        """The sessions are parked, and the next server finds them."""
        for kernel in self._by_id.values():
            kernel.stop_working()
            if self._records.load(kernel.record.id) not in (None, kernel.record):
                self._records.save(kernel.record)
