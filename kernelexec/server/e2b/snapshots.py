"""One tenant's snapshots, which the server keeps, as each serves as a template for new sandboxes."""

from __future__ import annotations

import secrets
import tempfile
import time
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from kernelexec.api.session import AsyncSession
from kernelexec.common.sizes import size_text
from kernelexec.server.e2b.models import Context, NewSnapshot, SnapshotRecord
from kernelexec.server.e2b.sandbox import Sandbox
from kernelexec.server.records import Records
from kernelexec.server.service import Service


def _name_and_tag(name: str) -> str:
    return name if ":" in name else f"{name}:default"


class Snapshots:
    """They share `max_parked_bytes` with the parked sessions, and go `keep_for` after their last use."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._records = Records(SnapshotRecord, service.folder_for("e2b-snapshots"))
        self._by_id = {record.id: record for record in self._records}
        self._variables: dict[str, Mapping[str, str]] = {}  # Of each one's sandbox. They are never stored.
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._share_quota()

    def _size(self) -> int:
        return sum(record.size for record in self._by_id.values())

    def _share_quota(self) -> None:
        keeper = self._service.keeper
        if keeper.store:
            keeper.store.quota = max(0, keeper.settings.max_parked_bytes - self._size())

    def _path(self, snapshot_id: str) -> Path:
        folder = self._service.folder_for("e2b-snapshots")
        if folder is None:
            self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="kernelexec-")
            folder = Path(self._temporary.name)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder / f"{snapshot_id}.snapshot"

    def all(self) -> list[SnapshotRecord]:
        """The newest first."""
        return sorted(self._by_id.values(), key=lambda record: -record.created_at)

    def get(self, id_or_name: str) -> SnapshotRecord | None:
        name = _name_and_tag(id_or_name)
        return self._by_id.get(id_or_name) or next((record for record in self.all() if record.name == name), None)

    def _check_room_for(self, size: int) -> None:
        keeper = self._service.keeper
        used = self._size() + (keeper.store.used if keeper.store else 0)
        quota = keeper.settings.max_parked_bytes
        if used + size > quota:
            message = f"Snapshots and paused sandboxes may take {size_text(quota)} (max_parked_bytes). Delete some."
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, message)

    async def create(self, sandbox: Sandbox, body: NewSnapshot) -> SnapshotRecord:
        """A name moves to the newest snapshot that is given it."""
        snapshot_id = secrets.token_hex(16)
        path = self._path(snapshot_id)
        async with self._service.transfers:
            self._check_room_for(1)
            try:
                offer = await sandbox.session.offer()
                size = (await sandbox.session.save(path)).size
                self._check_room_for(size)
            except BaseException:
                path.unlink(missing_ok=True)
                raise
        earlier = self.get(body.name) if body.name else None
        if earlier:
            earlier.name = None
            self._records.save(earlier)
        self._variables[snapshot_id] = offer.settings.env
        self._by_id[snapshot_id] = SnapshotRecord(
            id=snapshot_id,
            sandbox_id=sandbox.record.id,
            name=body.name and _name_and_tag(body.name),
            contexts=_copied(sandbox.record.contexts),
            keeps_memory=body.memory is not False,
            size=size,
            created_at=time.time(),
            used_at=time.time(),
        )
        self._records.save(self._by_id[snapshot_id])
        self._share_quota()
        return self._by_id[snapshot_id]

    async def resume(self, id_or_name: str, asked: dict[str, Any]) -> tuple[AsyncSession, dict[str, Context]]:
        record = self.get(id_or_name)
        if record is None:
            raise HTTPException(
                HTTPStatus.NOT_FOUND,
                f"The template {id_or_name!r:.100} was not found. kernelexec builds none: "
                "use base, code-interpreter-v1 or a snapshot's id. The server's image says what they hold.",
            )
        record.used_at = time.time()
        self._records.save(record)
        variables = {**self._variables.get(record.id, {}), **asked["env"]}
        options = self._service.options_within_ceilings(asked | {"env": variables})
        session = await self._service.box.resume(self._path(record.id), **options)
        if not record.keeps_memory:
            await session.reset()
        return session, _copied(record.contexts)

    def remove(self, record: SnapshotRecord) -> None:
        del self._by_id[record.id]
        self._variables.pop(record.id, None)
        self._path(record.id).unlink(missing_ok=True)
        self._records.remove(record.id)
        self._share_quota()

    def sweep(self) -> None:
        for record in self.all():
            stored = self._records.load(record.id) or record  # Another server may have used it.
            if time.time() - stored.used_at > self._service.operator_settings.keep_for:
                self.remove(record)

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()


def _copied(contexts: Mapping[str, Context]) -> dict[str, Context]:
    return {context_id: context.model_copy() for context_id, context in contexts.items()}
