"""All that a cell has put out so far, bounded as it arrives."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from kernelexec.common.sizes import KIB, MIB, size_text
from kernelexec.config import Settings
from kernelexec.execution.clipping import ClippedLog
from kernelexec.execution.displays import display_text
from kernelexec.execution.messages import Message
from kernelexec.execution.ordering import STREAMS
from kernelexec.execution.values import VALUES_FORM
from kernelexec.export.entries import Output
from kernelexec.result import Chunk, Listener

_MOST_DISPLAYS = 10_000
_LEAST_DISPLAY_BYTES = 16 * MIB  # So that a low limit on attachments does not take away the cell's last value.
_LEAST_MESSAGE_BYTES = 64 * MIB
_MOST_NOTICES = 20
_SMALL_BYTES = 128 * KIB
_JSON_TYPE = re.compile(r"application/(.*\+)?json")


@dataclass
class _Twins:
    """The displays that have one id. They are given the latest content only when they are read."""

    latest: Output
    size: int  # Of each.
    outputs: list[Output] = field(default_factory=list)


class Transcript:
    def __init__(self, settings: Settings) -> None:
        self.streams = {name: ClippedLog(settings.max_stream_chars) for name in STREAMS}
        self.notices: list[str] = []
        self._settings = settings
        self._cell_number = 0
        self._characters = 0
        self._has_cut_notice = False
        self._listener: Listener | None = None
        self._tells_values = False
        self._clear()

    def _clear(self) -> None:
        self.log = ClippedLog(self._settings.max_stream_chars)  # Text and displays, in order.
        self._displays_by_id: dict[str, _Twins] = {}
        self._display_count = 0
        self._display_bytes = 0
        self._clear_is_due = False

    def begin(self, cell_number: int, listener: Listener | None, *, tells_values: bool = False) -> None:
        """If it `tells_values`, the listener finds them in each display, as the form `VALUES_FORM`."""
        self._tells_values = tells_values
        self._cell_number = cell_number
        self._listener = listener
        for stream, text in self.log.pieces():  # What background work wrote since the last cell.
            if stream:
                self.tell(Chunk(text, stream))

    def end_backpressure(self) -> None:
        """The cell is being stopped, and must not be held back on its way."""
        if self._listener:
            self._listener.end_backpressure()

    @property
    def is_full(self) -> bool:
        """True while the reader of the output lags, and the cell should be held back."""
        return self._listener is not None and self._listener.is_full

    @property
    def is_empty(self) -> bool:
        return not (self._characters or self._display_count)

    @property
    def is_small(self) -> bool:
        return self._characters + self._display_bytes < _SMALL_BYTES

    @property
    def _display_limit(self) -> int:
        return max(self._settings.max_attachment_bytes, _LEAST_DISPLAY_BYTES)

    @property
    def room_for_a_message(self) -> int:
        """Even with no room for displays, a reply or an update must get through."""
        return max(self._display_limit - self._display_bytes, _LEAST_MESSAGE_BYTES)

    @property
    def was_cut(self) -> bool:
        return self._has_cut_notice or any(log.cut for log in (self.log, *self.streams.values()))

    def tell(self, chunk: Chunk) -> None:
        if self._listener:
            self._listener.push(chunk)

    def add_text(self, stream: str, text: str) -> None:
        if self._clear_is_due:
            self._clear()
        self._characters += len(text)
        self.streams[stream].add_text(stream, text)
        self.log.add_text(stream, text)
        if self._listener:
            self._listener.push(Chunk(text, stream))

    def add_notice(self, notice: str) -> None:
        if notice not in self.notices and len(self.notices) < _MOST_NOTICES:
            self.notices.append(notice)

    def add_cut(self, notice: str) -> None:
        self._has_cut_notice = True
        self.add_notice(notice)

    def add_message(self, message: Message) -> None:
        content = message.content
        if message.kind == "stream" and content["name"] in STREAMS:
            self.add_text(content["name"], content["text"])
        elif message.kind == "clear_output":
            self._add_clear(waits=bool(content.get("wait")))
        elif message.kind in ("display_data", "execute_result"):
            self._add_display(message)
        elif message.kind == "update_display_data":
            output = _output_of(message)
            self._update_displays(message, output)
            self._tell_display(message, output, "update")

    def _add_clear(self, *, waits: bool) -> None:
        """One that waits takes effect with the next output."""
        self._clear_is_due = True
        self.tell(Chunk("", "clear", {"output_type": "clear_output", "wait": waits}))
        if not waits:
            self._clear()

    def _add_display(self, message: Message) -> None:
        if self._clear_is_due:
            self._clear()
        output = _output_of(message)
        if message.kind == "execute_result":
            output["execution_count"] = self._cell_number
        # As in Jupyter, a repeated id updates the earlier ones too.
        if not self._update_displays(message, output):
            return
        if not output["data"] or not self._make_room(message.size, more_displays=1):
            return
        self.log.add_item(output)
        display_id = _display_id(message)
        if display_id is not None:
            twins = self._displays_by_id.setdefault(display_id, _Twins(output, message.size))
            twins.outputs.append(output)
        self._tell_display(message, output, "display")

    def _update_displays(self, message: Message, output: Output) -> bool:
        """Return False if there is no room."""
        display_id = _display_id(message)
        twins = None if display_id is None else self._displays_by_id.get(display_id)
        if twins is None:
            return True
        if not self._make_room((message.size - twins.size) * len(twins.outputs), more_displays=0):
            return False
        twins.latest = output
        twins.size = message.size
        return True

    def _tell_display(self, message: Message, output: Output, kind: str) -> None:
        if self._listener and output["data"]:
            display_id = _display_id(message)
            transient = {} if display_id is None else {"transient": {"display_id": display_id}}
            shown = without_values(output)
            told = output if self._tells_values else shown
            self._listener.push(Chunk(display_text(shown["data"]), kind, told | transient))

    def _make_room(self, more_bytes: int, more_displays: int) -> bool:
        limit = self._display_limit
        if self._display_bytes + more_bytes > limit or self._display_count + more_displays > _MOST_DISPLAYS:
            self.add_cut(
                f"Displays past {_MOST_DISPLAYS:,} or {size_text(limit)} (max_attachment_bytes) were left out."
            )
            return False
        self._display_bytes += more_bytes
        self._display_count += more_displays
        return True

    def outputs(self) -> list[Output]:
        return list(map(without_values, self.outputs_with_values()))

    def outputs_with_values(self) -> list[Output]:
        for twins in self._displays_by_id.values():
            for output in twins.outputs:
                output.update(data=twins.latest["data"], metadata=twins.latest["metadata"])
        outputs: list[Output] = []
        for stream, neighbours in itertools.groupby(self.log.pieces(), key=lambda piece: piece[0]):
            items = [item for _, item in neighbours]
            outputs += [{"output_type": "stream", "name": stream, "text": "".join(items)}] if stream else items
        return outputs


def _output_of(message: Message) -> Output:
    """Less the forms that nbformat would refuse."""
    forms = message.content["data"].items()
    data = {kind: form for kind, form in forms if isinstance(form, str) or _JSON_TYPE.fullmatch(kind)}
    return {"output_type": message.kind, "data": data, "metadata": _table(message.content.get("metadata"))}


def without_values(output: Output) -> Output:
    """As a notebook has it."""
    if VALUES_FORM not in output.get("data", ()):
        return output
    return output | {"data": {kind: form for kind, form in output["data"].items() if kind != VALUES_FORM}}


def _display_id(message: Message) -> str | None:
    display_id = _table(message.content.get("transient")).get("display_id")
    return display_id if isinstance(display_id, str) else None


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
