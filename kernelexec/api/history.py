"""What has happened in a session, kept for its notebook within a bound on memory."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kernelexec.api.portal import close_when_dropped
from kernelexec.common import heap
from kernelexec.common.json_cost import cost_of
from kernelexec.common.sizes import KIB, MIB
from kernelexec.common.threads import in_thread
from kernelexec.execution.source import without_stdin
from kernelexec.export.entries import CellRecord, Entry, InputFile, Note

MAX_HISTORY_BYTES = 256 * MIB
_MOST_EMBEDDED_BYTES = 64 * MIB
_ENTRY_BYTES = 2 * KIB
_LARGE_BYTES = 4 * MIB
_FREEING_SECONDS = 0.1
_DROPPED = {"output_type": "stream", "name": "stderr", "text": "[Output dropped: the session's history is full.]\n"}
_CUT = Note("*Earlier cells were dropped here, as the session's history was full.*")


@dataclass
class _Kept:
    entry: Entry
    cost: int


class History:
    """When it is full, the oldest cells lose their outputs. If that is not enough, the oldest entries go."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.inputs: deque[InputFile] = deque()
        self._kept: deque[_Kept] = deque()
        self._with_outputs: deque[_Kept] = deque()
        self._cost = 0
        self._embedded_bytes = 0
        self._is_cut = False
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, InputFile):
            self._embedded_bytes += len(entry.data or b"")
            entry = entry if self._embedded_bytes <= _MOST_EMBEDDED_BYTES else replace(entry, data=None)
            self.inputs.append(entry)
        kept = _Kept(entry, _cost_of(entry))
        self._kept.append(kept)
        self._cost += kept.cost
        if isinstance(entry, CellRecord) and (entry.outputs or entry.tool_calls or entry.invocation):
            self._with_outputs.append(kept)
        while self._cost > MAX_HISTORY_BYTES:
            self._make_room()

    def add_inputs(self, files: list[InputFile]) -> None:
        for file in files:
            self.add(file)

    def _make_room(self) -> None:
        if self._with_outputs:
            oldest = self._with_outputs.popleft()
            record = oldest.entry
            assert isinstance(record, CellRecord)
            self._cost -= oldest.cost
            oldest.entry = replace(
                record, outputs=[_DROPPED], tool_calls=[], invocation=without_stdin(record.invocation)
            )
            oldest.cost = _cost_of(oldest.entry)
            self._cost += oldest.cost
            return
        oldest = self._kept.popleft()
        self._cost -= oldest.cost
        self._is_cut = True
        if isinstance(oldest.entry, InputFile):
            self.inputs.popleft()

    def entries(self) -> list[Entry]:
        return [*([_CUT] if self._is_cut else []), *(kept.entry for kept in self._kept)]

    @property
    def is_large(self) -> bool:
        return self._cost + self._embedded_bytes > _LARGE_BYTES

    def trim_heap_when_dropped(self) -> None:
        """Or the memory that it had would be of no use to sandboxes."""
        if self.is_large:
            close_when_dropped(self, _trim_once_freed)


async def _trim_once_freed() -> None:
    await asyncio.sleep(_FREEING_SECONDS)
    await in_thread(heap.trim)


def _cost_of(entry: Entry) -> int:
    if isinstance(entry, CellRecord):
        return _ENTRY_BYTES + cost_of([entry.code, entry.outputs, entry.tool_calls, entry.invocation])
    return _ENTRY_BYTES + (cost_of(entry.markdown) if isinstance(entry, Note) else 0)
