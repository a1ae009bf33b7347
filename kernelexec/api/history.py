"""What has happened in a session, kept for its notebook."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from kernelexec.common.sizes import MIB
from kernelexec.export.entries import DROPPED_OUTPUT, CellRecord, Entry, InputFile, without_stdin

MAX_HISTORY_BYTES = 256 * MIB
_MOST_EMBEDDED_BYTES = 64 * MIB


class History:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.inputs: list[InputFile] = []
        self._entries: list[Entry] = []
        self._with_outputs: deque[tuple[int, CellRecord, int]] = deque()  # Each one's index, itself and its size.
        self._output_bytes = 0
        self._embedded_bytes = 0
        for entry in entries:
            if isinstance(entry, CellRecord):
                self.add_cell(entry)
            elif isinstance(entry, InputFile):
                self.add_inputs([entry])
            else:
                self.add(entry)

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def add_inputs(self, files: list[InputFile]) -> None:
        for file in files:
            self._embedded_bytes += len(file.data or b"")
            kept = file if self._embedded_bytes <= _MOST_EMBEDDED_BYTES else replace(file, data=None)
            self.inputs.append(kept)
            self.add(kept)

    def add_cell(self, record: CellRecord) -> None:
        size = _output_size(record)
        if size:
            self._with_outputs.append((len(self._entries), record, size))
            self._output_bytes += size
        self.add(record)
        while self._output_bytes > MAX_HISTORY_BYTES:
            index, oldest, freed = self._with_outputs.popleft()
            self._entries[index] = replace(
                oldest, outputs=[DROPPED_OUTPUT], invocation=without_stdin(oldest.invocation)
            )
            self._output_bytes -= freed

    def entries(self) -> list[Entry]:
        return list(self._entries)


def _output_size(record: CellRecord) -> int:
    size = sum(len(record.invocation.get(name, "")) for name in ("stdin", "stdin_base64"))
    for output in record.outputs:
        forms = [*output.get("data", {}).values(), output.get("text", "")]
        size += sum(len(form if isinstance(form, str) else str(form)) for form in forms)
    return size
