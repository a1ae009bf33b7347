"""Text from a sandbox, made fit for a model or a terminal."""

from __future__ import annotations

import re

_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
# Escape sequences, then every control character but tab, line feed, backspace and carriage return.
_CONTROL = (
    r"\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]|\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)|\x1b[ -/]{0,4}[0-Z\\^-~]"
    r"|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_ANY_CONTROL = re.compile(_CONTROL)
_ALL_BUT_COLOUR = re.compile(f"({_COLOUR})|{_CONTROL}|\x08")
_MOVES = re.compile(r"(\r|\x08+|\x1b\[\d{0,3}A)")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?)?\Z")


def cut_notice(characters: int) -> str:
    return f"\n[... {characters:,} characters cut ...]\n"


def clip(text: str, limit: int, already_cut: int = 0) -> str:
    """The head and tail of `text`, with a notice between them, in at most `limit` characters."""
    if len(text) <= limit:
        return text
    room = max(0, limit - len(cut_notice(len(text) + already_cut)))
    head, tail = text[: room - room // 2], text[len(text) - room // 2 :]
    return head + cut_notice(len(text) - room + already_cut) + tail


def plain(text: str) -> str:
    """What a terminal would be left showing: the last state of each progress bar, and no codes."""
    text = text.replace("\r\n", "\n")
    if "\r" in text or "\x08" in text or re.search(r"\x1b\[\d{0,3}A", text):
        return _redrawn(text)
    return _ANY_CONTROL.sub("", text)


def _redrawn(text: str) -> str:
    lines: list[list[str]] = [[]]
    row, restart = 0, False
    for index, part in enumerate(_MOVES.split(text)):
        if index % 2 == 0:
            for number, piece in enumerate(_ANY_CONTROL.sub("", part).split("\n")):
                if number:
                    row, restart = row + 1, True
                    lines += [[] for _ in range(row + 1 - len(lines))]
                if piece:
                    if restart:
                        lines[row].clear()
                    lines[row] += piece
                    restart = False
        elif part == "\r":
            restart = True
        elif part[0] == "\x08":
            del lines[row][-len(part) :]
        else:
            row, restart = max(0, row - int(part[2:-1] or 1)), True
    return "\n".join(map("".join, lines))


class TerminalFilter:
    """Lets colour through and no other code, even one that arrives in two pieces."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        unfinished = _UNFINISHED.search(text, max(0, len(text) - 4200))
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return _ALL_BUT_COLOUR.sub(lambda found: found[1] or "", text[:cut])


def is_picture(mime_type: str) -> bool:
    return mime_type.startswith("image/")
