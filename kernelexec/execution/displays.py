"""What a display amounts to for a model: text to read, and media that become attachments."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelexec.execution.html_text import html_text

# Enough for a table of 50,000 cells. The smaller bound is for the core loop, which keeps the deadlines.
MOST_TAGS, MOST_TAGS_WHILE_RUNNING = 200_000, 20_000
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")
_DATA_URL = re.compile(r"data:([\w.+-]{1,50}/[\w.+-]{1,100})(?:;[\w=.-]{1,50}){0,4};base64,([A-Za-z0-9+/]{32,}+=*+)")
# What Python, matplotlib, Pillow and IRkernel give as the text of a value that has none of its own.
_PLACEHOLDER = re.compile(
    r"<([\w.<>]+( object| figure)?|.* at 0x[0-9a-f]+|class '.*'|Figure size .*|PIL\..*)>|plot without title"
)
_LONGEST_PLACEHOLDER = 500
_NEEDS_BROWSER = re.compile(r"(?i)<(script|iframe|svg|canvas)\b")


@dataclass(frozen=True)
class Media:
    mime_type: str
    content: str
    is_base64: bool

    @property
    def noun(self) -> str:
        family = self.mime_type.partition("/")[0]
        if family in ("image", "audio", "video"):
            return family
        return "figure" if self.mime_type.endswith(("/html", "+json", "/pdf")) else "file"

    def decode(self) -> bytes:
        """Raises ValueError if the base64 is broken."""
        return base64.b64decode(self.content) if self.is_base64 else self.content.encode(errors="replace")


Part = str | Media


def display_parts(data: Mapping[str, Any], most_tags: int = MOST_TAGS) -> list[Part]:
    """`data` is a display's forms, by MIME type."""
    plain = data.get("text/plain", "")
    has_own_text = bool(plain) and not (len(plain) < _LONGEST_PLACEHOLDER and _PLACEHOLDER.fullmatch(plain))
    media = _whole_media(data)
    markup = "" if media and has_own_text else data.get("text/html", "")
    needs_browser = not media and _NEEDS_BROWSER.search(markup) is not None
    is_worth_reading = needs_browser or not has_own_text or ";base64," in markup
    page_text = html_text(markup, most_tags) if is_worth_reading else ""

    if has_own_text:
        parts = _split_off_media(plain)
        media += [part for part in _split_off_media(page_text) if isinstance(part, Media) and part not in parts]
    else:
        parts = _split_off_media(_other_text(data, page_text))
    if needs_browser and not (has_own_text and page_text):
        media.append(Media("text/html", markup, is_base64=False))
    if not parts and not media:
        kinds = [kind for kind in data if kind != "text/plain"]
        return [f"[{', '.join(kinds)}]" if kinds else plain]
    for item in media:
        parts += ["\n", item] if parts else [item]
    return parts


def display_text(data: Mapping[str, Any]) -> str:
    """What stands for a display while its cell runs, before its media have names."""
    parts = display_parts(data, MOST_TAGS_WHILE_RUNNING)
    return "".join(part if isinstance(part, str) else f"[{part.noun}]" for part in parts) + "\n"


def _whole_media(data: Mapping[str, Any]) -> list[Media]:
    """The best of the forms that are files in themselves."""
    for kind in (*_PICTURES, *data):
        if kind not in data:
            continue
        if kind.startswith(("image/", "audio/", "video/")) or kind == "application/pdf":
            return [Media(kind, data[kind], is_base64=kind != "image/svg+xml")]
        if kind.startswith("application/vnd.vega") and "text/html" not in data:
            return [Media(kind, json.dumps(data[kind]), is_base64=False)]
    return []


def _other_text(data: Mapping[str, Any], page_text: str) -> str:
    text: str = data.get("text/markdown") or page_text or data.get("text/latex") or ""
    if not text and "application/json" in data:
        return json.dumps(data["application/json"], ensure_ascii=False)
    return text


def _split_off_media(text: str) -> list[Part]:
    parts: list[Part] = []
    position = 0
    for found in _DATA_URL.finditer(text):
        parts += [text[position : found.start()], Media(found[1].lower(), found[2], is_base64=True)]
        position = found.end()
    parts.append(text[position:])
    return [part for part in parts if part]
