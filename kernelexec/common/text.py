"""Text on its way into a sandbox, and on its way out to a model or a terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernelexec.common.sizes import MIB, size_text
from kernelexec.errors import InputError

MAX_CODE_BYTES = 8 * MIB
_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
# Escape sequences, then every control character but tab, line feed, backspace and carriage return.
_CONTROL = (
    r"\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]|\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)|\x1b[ -/]{0,4}[0-Z\\^-~]"
    r"|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_ANY_CONTROL = re.compile(_CONTROL)
_ALL_BUT_COLOUR = re.compile(f"({_COLOUR})|{_CONTROL}|\x08")
_MOVES = re.compile(r"(\r|\x08+|\x1b\[\d{0,3}A)")
_PRINTABLE = b"\t\n" + bytes(range(ord(" "), ord("~") + 1))
_LONGEST_CODE = 4200
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?)?\Z")


def check_code(code: object) -> str:
    """Return a cell's text with no BOM and with plain line ends, or refuse it."""
    if not isinstance(code, str):
        raise InputError(f"The code must be text, not {type(code).__name__}.")
    try:
        is_too_long = len(code) > MAX_CODE_BYTES or len(code.encode()) > MAX_CODE_BYTES
    except UnicodeEncodeError as error:
        raise InputError(f"The code has half a surrogate pair at character {error.start}.") from None
    if is_too_long:
        raise InputError(f"The code is over {size_text(MAX_CODE_BYTES)}. Pass data with files= instead.")
    return code.removeprefix("\ufeff").replace("\r\n", "\n")


def listed(entries: Sequence[str], most: int) -> str:
    """The first entries, and how many more there are."""
    more = f" and {len(entries) - most:,} more" if len(entries) > most else ""
    return ", ".join(entries[:most]) + more


def cut_notice(characters: int) -> str:
    return f"\n[... {characters:,} characters cut ...]\n"


def clip(text: str, limit: int, already_cut: int = 0) -> str:
    """The head and tail of `text`, with a notice between them, in at most `limit` characters."""
    if len(text) <= limit:
        return text
    room = max(0, limit - len(cut_notice(len(text) + already_cut)))
    head = text[: room - room // 2]
    tail = text[len(text) - room // 2 :]
    return head + cut_notice(len(text) - room + already_cut) + tail


def plain(text: str) -> str:
    """What a terminal would be left showing: the last state of each progress bar, and no codes."""
    if text.isascii() and not text.encode().translate(None, _PRINTABLE):  # Twenty times as fast as a search.
        return text
    text = text.replace("\r\n", "\n")
    if "\r" in text or "\x08" in text or re.search(r"\x1b\[\d{0,3}A", text):
        return _redrawn(text)
    return _ANY_CONTROL.sub("", text)


def _redrawn(text: str) -> str:
    screen = _Screen()
    first_text, *rest = _MOVES.split(text)
    screen.write(first_text)
    for move, following_text in zip(rest[::2], rest[1::2], strict=True):
        screen.move(move)
        screen.write(following_text)
    return "\n".join(map("".join, screen.lines))


class _Screen:
    """Just enough of a terminal for progress bars. Text at the start of a line replaces the whole line."""

    def __init__(self) -> None:
        self.lines: list[list[str]] = [[]]
        self._row = 0
        self._is_at_line_start = False

    def write(self, text: str) -> None:
        first_line, *later_lines = _ANY_CONTROL.sub("", text).split("\n")
        self._write_in_line(first_line)
        for line in later_lines:
            self._row += 1
            self._is_at_line_start = True
            if self._row == len(self.lines):
                self.lines.append([])
            self._write_in_line(line)

    def _write_in_line(self, text: str) -> None:
        if text:
            if self._is_at_line_start:
                self.lines[self._row].clear()
            self.lines[self._row] += text
            self._is_at_line_start = False

    def move(self, code: str) -> None:
        if code.startswith("\x08"):
            del self.lines[self._row][-len(code) :]
            return
        self._is_at_line_start = True
        if code != "\r":
            rows_up = int(code.removeprefix("\x1b[").removesuffix("A") or 1)
            self._row = max(0, self._row - rows_up)


class TerminalFilter:
    """Lets colour through and no other code, even one that arrives in two pieces."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_CODE))
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return _ALL_BUT_COLOUR.sub(lambda found: found[1] or "", text[:cut])
