"""Keeps the attachments of results that went out over MCP, whose answers have room only for their names."""

from __future__ import annotations

import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Sequence

from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import CapacityError, MissingFileError
from kernelexec.result import Attachment
from kernelexec.server.bodies import SMALL_BODY
from kernelexec.server.request_memory import spare_memory

QUOTA = 2048 * MIB
_ROW_BYTES = 1024  # What an empty file counts for.
_SCHEMA = """
    CREATE TABLE results (id TEXT PRIMARY KEY, kept_at REAL, size INTEGER);
    CREATE TABLE files (result TEXT, name TEXT, mime_type TEXT, data BLOB, PRIMARY KEY (result, name));
"""


class FileStore:
    """On disk, for `seconds` each. Past `quota`, the oldest go first. Its methods block."""

    def __init__(self, seconds: float, quota: int = QUOTA) -> None:
        self.seconds = seconds
        self._quota = quota
        self._size = 0
        self._lock = threading.Lock()
        # With no name, the database is a file that is gone once this process is, however it ends.
        self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._database.executescript(_SCHEMA)

    def keep(self, attachments: Sequence[Attachment]) -> str:
        """Return an id that cannot be guessed. Raises OSError if there is no room."""
        result_id = secrets.token_hex(16)
        size = sum(len(attachment.data) + _ROW_BYTES for attachment in attachments)
        rows = [(result_id, item.name, item.mime_type, item.data) for item in attachments]
        sizes = {attachment.name: len(attachment.data) for attachment in attachments}
        rows.append((result_id, "", "application/json", json.dumps({"files": sizes}).encode()))
        with self._lock:
            self._drop_old(room_for=size)
            try:
                self._database.execute("INSERT INTO results VALUES (?, ?, ?)", (result_id, time.monotonic(), size))
                self._size += size
                self._database.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", rows)
            except (sqlite3.Error, OverflowError) as error:
                raise OSError(str(error)) from None
        return result_id

    def get(self, result_id: str, name: str, *, copies: int = 2) -> Attachment:
        """The empty name gives a list of the result's files, in JSON. There must be memory for so many `copies`."""
        source = "FROM files WHERE result = ? AND name = ?"
        with self._lock:
            self._drop_old(room_for=0)
            (size,) = self._database.execute(f"SELECT total(length(data)) {source}", (result_id, name)).fetchone()
            if size > SMALL_BODY and size * copies > spare_memory():
                raise CapacityError("The server has no memory for this file now. It is kept, so try again later.")
            row = self._database.execute(f"SELECT name, mime_type, data {source}", (result_id, name)).fetchone()
        if row is None:
            raise MissingFileError(
                f"There is no such file. A result's files are kept for {self.seconds:g} seconds, "
                f"or until newer ones need the {size_text(self._quota)} that there is for all."
            )
        return Attachment(*row)

    def _drop_old(self, room_for: int) -> None:
        while True:
            oldest = self._database.execute("SELECT * FROM results ORDER BY rowid LIMIT 1").fetchone()
            if oldest is None:
                return
            result_id, kept_at, size = oldest
            has_expired = time.monotonic() - kept_at > self.seconds
            needs_room = room_for and self._size + room_for > self._quota
            if not (has_expired or needs_room):
                return
            self._database.execute("DELETE FROM files WHERE result = ?", (result_id,))
            self._database.execute("DELETE FROM results WHERE id = ?", (result_id,))
            self._size -= size
