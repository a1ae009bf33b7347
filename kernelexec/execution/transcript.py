"""All that a cell has put out so far, bounded as it arrives."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import Any

from ..config import Settings, size_text
from ..contract import Listener
from ..result import Chunk, Output
from .clipping import Clipped
from .displays import display_text
from .messages import Message
from .ordering import STREAMS

_MOST_DISPLAYS = 10_000
_MOST_NOTICES = 20
_JSON_TYPE = re.compile(r"application/(.*\+)?json")


class Transcript:
    def __init__(self, settings: Settings) -> None:
        self.streams = {name: Clipped(settings.max_stream_chars) for name in STREAMS}
        self.notices: list[str] = []
        self.truncated = False
        self.number = self._written = 0
        self._settings = settings
        self._listener: Listener | None = None
        self._clear()

    def _clear(self) -> None:
        self.log = Clipped(self._settings.max_stream_chars)
        self._by_id: defaultdict[str, list[Output]] = defaultdict(list)
        self._sizes: dict[int, int] = {}
        self._display_bytes = 0
        self._clear_is_due = False

    def begin(self, number: int, listener: Listener | None) -> None:
        self.number, self._listener = number, listener
        for stream, text in self.log.pieces():  # What background work wrote since the last cell.
            if stream:
                self.tell(Chunk(text, stream))

    def stop_waiting_for_listener(self) -> None:
        """The cell is being stopped, and must not be held back on its way."""
        if self._listener:
            self._listener.hurry()

    @property
    def is_full(self) -> bool:
        return self._listener is not None and self._listener.is_full

    @property
    def is_empty(self) -> bool:
        return not (self._written or self._sizes)

    @property
    def is_small(self) -> bool:
        return self._written + self._display_bytes < 2**17

    def tell(self, chunk: Chunk) -> None:
        if self._listener:
            self._listener.push(chunk)

    def add_text(self, stream: str, text: str) -> None:
        if self._clear_is_due:
            self._clear()
        self._written += len(text)
        self.streams[stream].add_text(stream, text)
        self.log.add_text(stream, text)
        if self._listener:
            self._listener.push(Chunk(text, stream))

    def add_notice(self, notice: str) -> None:
        if notice not in self.notices and len(self.notices) < _MOST_NOTICES:
            self.notices.append(notice)

    def add_cut(self, notice: str) -> None:
        self.truncated = True
        self.add_notice(notice)

    def add_message(self, message: Message) -> None:
        content = message.content
        if message.kind == "stream" and content["name"] in STREAMS:
            self.add_text(content["name"], content["text"])
        elif message.kind == "clear_output":
            self._clear_is_due = True
            self.tell(Chunk("", "clear", {"output_type": message.kind, "wait": bool(content.get("wait"))}))
            if not content.get("wait"):
                self._clear()
        elif message.kind in ("display_data", "execute_result", "update_display_data"):
            self._add_display(message)

    def _add_display(self, message: Message) -> None:
        content, is_update = message.content, message.kind == "update_display_data"
        if self._clear_is_due and not is_update:
            self._clear()
        data = {
            kind: form
            for kind, form in content["data"].items()
            if isinstance(form, str) or _JSON_TYPE.fullmatch(kind)
        }
        shown = {"data": data, "metadata": _table(content.get("metadata"))}
        identity = _table(content.get("transient")).get("display_id")
        targets = (
            self._by_id[identity]
            if isinstance(identity, str) and (identity in self._by_id or not is_update)
            else []
        )
        for target in targets:
            if self._make_room(target, message.size):
                target.update(shown)
        output: Output = {"output_type": message.kind, **shown}
        if message.kind == "execute_result":
            output["execution_count"] = self.number
        if data and not is_update and self._make_room(output, message.size):
            targets.append(output)
            self.log.add_item(output)
        if self._listener and data and (is_update or id(output) in self._sizes):
            transient = {"transient": {"display_id": identity}} if isinstance(identity, str) else {}
            self.tell(Chunk(display_text(data), "update" if is_update else "display", output | transient))
        if not targets and isinstance(identity, str):
            self._by_id.pop(identity, None)

    def _make_room(self, output: Output, size: int) -> bool:
        # With a floor, so that a low limit on attachments does not take away the cell's last value.
        limit = max(self._settings.max_attachment_bytes, 16 * 2**20)
        total = self._display_bytes - self._sizes.get(id(output), 0) + size
        if total > limit or (id(output) not in self._sizes and len(self._sizes) >= _MOST_DISPLAYS):
            self.add_cut(
                f"Displays past {_MOST_DISPLAYS:,} or {size_text(limit)} (max_attachment_bytes) were left out."
            )
            return False
        self._display_bytes, self._sizes[id(output)] = total, size
        return True

    def outputs(self) -> list[Output]:
        outputs: list[Output] = []
        for stream, group in itertools.groupby(self.log.pieces(), key=lambda piece: piece[0]):
            items = [item for _, item in group]
            outputs += (
                [{"output_type": "stream", "name": stream, "text": "".join(items)}] if stream else items
            )
        return outputs


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
