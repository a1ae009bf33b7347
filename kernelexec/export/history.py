"""What has happened in a session, kept for its notebook."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from ..result import Input, Result


class Reset:
    """The session's variables were forgotten at this point."""


Entry = str | Input | Result | Reset  # A string is a Markdown note.
MAX_HISTORY_BYTES = 256 * 2**20
_DROPPED = {
    "output_type": "stream",
    "name": "stderr",
    "text": "[Output dropped: the session's history is full.]\n",
}


class History:
    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self._entries: list[Entry] = []
        self._sizes: deque[tuple[int, int]] = deque()
        self._size = self._embedded = 0

    def add(self, *entries: Entry) -> None:
        for entry in entries:
            size = 0
            if isinstance(entry, Result):
                entry = replace(entry, attachments=[], output="", stdout="", stderr="", inputs=[])
                forms = (
                    form
                    for output in entry.outputs
                    for form in (*output.get("data", {}).values(), output.get("text", ""))
                )
                size = sum(len(form if isinstance(form, str) else str(form)) for form in forms)
            elif isinstance(entry, Input):
                self._embedded += len(entry.data or b"")
                entry = entry if self._embedded <= MAX_HISTORY_BYTES // 4 else replace(entry, data=None)
                self.inputs.append(entry)
            self._sizes.append((len(self._entries), size))
            self._entries.append(entry)
            self._size += size
        while self._size > MAX_HISTORY_BYTES:
            index, size = self._sizes.popleft()
            self._size -= size
            if size and isinstance(oldest := self._entries[index], Result):
                oldest.outputs = [_DROPPED]

    def add_reset(self) -> None:
        self.add(Reset())

    def entries(self) -> list[Entry]:
        return list(self._entries)
