"""A result as a model should get it, before it is given any provider's shape."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field

from kernelexec.agents.pictures import fitted
from kernelexec.agents.prompts import TIMEOUT_MARKER, safe_seconds
from kernelexec.common.names import by_importance
from kernelexec.common.sizes import size_text
from kernelexec.common.text import clip, listed
from kernelexec.result import Attachment, Result, Status

_MOST_IMAGES = 20
_LARGEST_IMAGE = 3_700_000  # Which is the 5 MB of base64 that every provider takes.
_FILES_NAMED = 50
_LONGEST_NAME_SHOWN = 200


@dataclass(frozen=True)
class Limits:
    """What the receiver of an answer can take."""

    image_bytes: int = 12_000_000
    text_chars: int | None = None
    images_with_errors: bool = True


LIMITS = {
    "openai": Limits(),
    "openai-chat": Limits(),
    # An error with an image is refused, and so is every later request of that conversation.
    "anthropic": Limits(images_with_errors=False),
    # Hosts pass the result on to Anthropic, and Claude Desktop takes 1 MB. Base64 adds a third to the
    # pictures, and a character may take six bytes of JSON.
    "mcp": Limits(image_bytes=500_000, text_chars=36_000, images_with_errors=False),
}


@dataclass
class Answer:
    """What to tell a model of its call.

    Attributes:
        texts: The text blocks, in order.
        is_error: Whether the cell failed, or did not run.
        images: The pictures to show, each as its MIME type and base64.
        result: The cell's `Result`, with all its attachments. None if no cell ran.
    """

    texts: list[str]
    is_error: bool = False
    images: list[tuple[str, str]] = field(default_factory=list)
    result: Result | None = field(default=None, repr=False)

    @classmethod
    def refusal(cls, reason: str) -> Answer:
        """The answer to a call that did not run."""
        return cls([reason], is_error=True)


def answer_to(result: Result, budget: float, limits: Limits, *, session: bool) -> Answer:
    """This blocks while pictures are scaled."""
    is_error = result.status != Status.OK
    may_show = limits.images_with_errors or not is_error
    pictures = _fit_pictures(result.images, limits.image_bytes) if may_show else {}
    text = result.output or "[The cell ran, and printed nothing.]"
    listing = _file_listing(result, set(pictures))
    if listing:
        text = f"{text.rstrip()}\n{listing}"
    if result.images and not may_show:
        text += "\n[Pictures cannot be shown with an error. The user has them; draw them again to see them.]"
    if limits.text_chars:
        text = clip(text, limits.text_chars)

    if result.status == Status.TIMEOUT:
        state = "" if session else "No variable or file is kept for the next call. "
        advice = f"Split the work into cells of under {safe_seconds(budget)} seconds each, or make it faster."
        texts = [TIMEOUT_MARKER, f"{text.rstrip()}\n{state}{advice}"]
    elif text.strip() in ("", TIMEOUT_MARKER):
        # Providers refuse a blank block, and a cell must not pass for a timeout.
        texts = [f"[The cell printed {text!r}.]"]
    else:
        texts = [text]
    images = [(mime_type, base64.b64encode(data).decode()) for mime_type, data in pictures.values()]
    return Answer(texts, is_error, images, result)


def _fit_pictures(candidates: list[Attachment], room: int) -> dict[str, tuple[str, bytes]]:
    pictures: dict[str, tuple[str, bytes]] = {}
    for index, candidate in enumerate(candidates):
        slots = _MOST_IMAGES - len(pictures)
        if slots == 0:
            break
        # Each may take what the later ones, at their fair share or their own size, do not need.
        later = candidates[index + 1 : index + slots]
        share = room // (len(later) + 1)
        reserved = sum(min(share, len(other.data)) for other in later)
        picture = fitted(candidate.data, min(_LARGEST_IMAGE, room - reserved))
        if picture:
            pictures[candidate.name] = picture
            room -= len(picture[1])
    return pictures


def _file_listing(result: Result, shown: set[str]) -> str:
    """Names the attachments, but for the pictures that the model sees and whose names it has read."""
    images = {image.name for image in result.images}
    sizes = {
        attachment.name: len(attachment.data)
        for attachment in result.attachments
        if attachment.name not in shown or attachment.name not in result.output
    }
    chosen = set(by_importance(sizes)[:_FILES_NAMED])
    entries = []
    for name in filter(chosen.__contains__, sizes):
        remark = ", shown below" if name in shown else ", not shown" if name in images else ""
        entries.append(f"{name[-_LONGEST_NAME_SHOWN:]!r} ({size_text(sizes[name])}{remark})")
    entries += [name for name in sizes if name not in chosen]  # These are only counted.
    return f"[Files: {listed(entries, _FILES_NAMED)}]" if entries else ""
