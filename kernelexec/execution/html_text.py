"""The text that a browser would show for some HTML. It takes time in line with the input, however broken."""

from __future__ import annotations

import html
import re

# Every branch matches to its end or to the end of the text, so nothing is ever scanned twice.
_ATTRIBUTES = r"""(?:=\s*+"[^"]*+"?|=\s*+'[^']*+'?|[^<>])*+"""
_MARKUP = re.compile(
    rf"<!--.*?(?:-->|\Z)|<[!?][^>]*+>?"
    rf"|<(script|style|title|svg|noscript|template)\b.*?(?:</\1\s*+>|\Z)"
    rf"|<(?P<closes>/?)(?P<name>[a-z][\w:-]*+)(?P<attributes>{_ATTRIBUTES})(?P<end>>|\Z)?",
    re.DOTALL | re.IGNORECASE,
)
_ATTRIBUTE = re.compile(r"""([\w-]++)(?:\s*+=\s*+("[^"]*+"?|'[^']*+'?|\S*+))?""")
_HIDDEN = re.compile(r"display\s*+:\s*+none")
_BLOCKS = frozenset({
    "article", "blockquote", "caption", "dd", "details", "div", "dt", "figcaption", "footer", "h1", "h2", "h3",
    "h4", "h5", "h6", "header", "hr", "li", "p", "pre", "section", "summary", "table", "tr", "br",
})  # fmt: skip
_PLAYERS = ("audio", "video")
_WIDEST_SPAN = 50
_CELL_BORDER = " | "


def html_text(markup: str, most_tags: int) -> str:
    """A table's rows become lines, with `|` between cells. Embedded media stay, as their `data:` URLs."""
    writer = _Writer()
    position = 0
    for count, found in enumerate(_MARKUP.finditer(markup)):
        if count == most_tags:
            return f"{writer.text()}\n[The rest of this display is left out.]"
        writer.add_text(markup[position : found.start()])
        position = found.end()
        if found["name"] and found["end"] is None:  # A Styler does not escape a value such as "<LOD".
            writer.add_text(found[0])
        elif found["closes"]:
            writer.close(found["name"].lower())
        elif found["name"]:
            writer.open(found["name"].lower(), found["attributes"])
    writer.add_text(markup[position:])
    return writer.text()


def _parse_attributes(text: str) -> dict[str, str]:
    return {name.lower(): html.unescape(value.strip("\"'")) for name, value in _ATTRIBUTE.findall(text)}


def _span(value: str | None) -> int:
    return int(value) if value and re.fullmatch(r"[1-9][0-9]{0,5}", value) else 1


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._line: list[str] = []
        self._is_preformatted = False
        self._in_player = False  # Whose text is for browsers that cannot play it.
        self._hidden_name = ""  # Of the element that a style hides, and how many of that name are open.
        self._hidden_depth = 0
        self._link = ""
        self._row = 0
        self._column = 0  # The next free one. 0 outside a cell.
        self._borders = 0
        self._covered_until: dict[int, int] = {}  # By column, the last row that a cell from above fills.

    def text(self) -> str:
        self._end_line()
        return "\n".join(self._lines)

    def add_text(self, text: str) -> None:
        if text and not self._in_player and not self._hidden_depth:
            self._line.append(html.unescape(text))

    def open(self, name: str, attribute_text: str) -> None:
        if self._hidden_depth:
            self._hidden_depth += name == self._hidden_name
        elif name in ("span", "div") and _HIDDEN.search(_parse_attributes(attribute_text).get("style", "")):
            self._hidden_name = name
            self._hidden_depth = 1
        elif name in ("td", "th"):
            self._open_cell(_parse_attributes(attribute_text) if "span" in attribute_text.lower() else {})
        elif name in ("img", "source", "embed", "iframe", *_PLAYERS):
            self._add_media(name, _parse_attributes(attribute_text))
        elif name == "a":
            self._link = _parse_attributes(attribute_text).get("href", "")
        elif name in _BLOCKS:
            self._break(name)
            self._is_preformatted |= name == "pre"
            if name == "li":
                self._line.append("- ")
        elif name in ("sup", "sub"):  # Or 10 squared would read as 102.
            self._line.append("^" if name == "sup" else "_")

    def close(self, name: str) -> None:
        if self._hidden_depth:
            self._hidden_depth -= name == self._hidden_name
        elif name in _PLAYERS:
            self._in_player = False
        elif name == "a" and self._link and not self._link.startswith("#"):
            self._line.append(f" ({self._link})")
            self._link = ""
        elif name in _BLOCKS:
            self._break(name)
            self._is_preformatted &= name != "pre"

    def _add_media(self, name: str, attributes: dict[str, str]) -> None:
        self._in_player |= name in _PLAYERS
        source = attributes.get("src", "")
        if source.startswith("data:") and ";base64," in source:
            self._line.append(f" {''.join(source.split())} ")
        elif source:
            self._line.append(f" [{name} at {source[:200]}] ")

    def _open_cell(self, attributes: dict[str, str]) -> None:
        while self._column < _WIDEST_SPAN and self._covered_until.get(self._column, -1) >= self._row:
            self._column += 1
        self._line.append(_CELL_BORDER * (self._column - self._borders))
        self._borders = self._column
        for _ in range(min(_span(attributes.get("colspan")), _WIDEST_SPAN)):
            if "rowspan" in attributes:
                self._covered_until[self._column] = self._row + _span(attributes["rowspan"]) - 1
            self._column += 1

    def _break(self, name: str) -> None:
        if self._column and name not in ("tr", "table"):  # A row stays on one line.
            self._line.append(" ")
            return
        self._end_line()
        if self._column:
            self._row += 1
        self._column = self._borders = 0
        if name == "table":
            self._covered_until.clear()

    def _end_line(self) -> None:
        line = "".join(self._line)
        self._line.clear()
        if line.strip():
            self._lines.append(line.strip("\n") if self._is_preformatted else " ".join(line.split()))
