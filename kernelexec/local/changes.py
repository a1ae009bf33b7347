"""Which files each cell of a session has made or changed, told by their stamps and never by their content."""

from __future__ import annotations

import asyncio
import time
from typing import BinaryIO

from ..execution.attachments import scan_sandbox
from ..sandbox.runtime import Files, Stamp
from ..threads import in_thread

_FILE_TIME_TICK = 0.01


class Changes:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._stamps: dict[str, Stamp] = {}
        self._settled_at = 0.0

    async def settle(self) -> None:
        """File times move in ticks, so a change in the same tick as the last would go unseen."""
        if (wait := self._settled_at - time.monotonic()) > 0:
            await asyncio.sleep(wait)

    async def since_last_cell(self) -> dict[str, Stamp]:
        return self._compare() if self._files.are_few() else await in_thread(self._compare)

    def _compare(self) -> dict[str, Stamp]:
        before, self._stamps = self._stamps, scan_sandbox(self._files)
        changed = {path: stamp for path, stamp in self._stamps.items() if before.get(path) != stamp}
        if changed:
            age = time.time_ns() - max(stamp.changed_ns for stamp in changed.values())
            self._settled_at = time.monotonic() + _FILE_TIME_TICK - min(max(0, age), 10**9) / 1e9
        return changed

    def names(self) -> set[str]:
        """Of all the workspace's files."""
        return {path.removeprefix("work/") for path in self._stamps if path.startswith("work/")}

    def put(self, path: str, source: BinaryIO, mode: int) -> None:
        """Put in a file, which is then not a cell's doing. This blocks."""
        self._stamps[path] = self._files.put(path, source, mode)
