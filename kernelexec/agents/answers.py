"""A result as a model should get it, before it is given any provider's shape."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, field

from PIL import Image

from ..config import size_text
from ..result import Attachment, Result, Status
from .wording import TIMEOUT_MARKER, safe_seconds

# What every provider takes: 5 MB of base64, and 2,000 pixels a side.
_LARGEST_IMAGE = 3_700_000
_LONGEST_SIDE = 2000
_MOST_IMAGES = 20
_MOST_IMAGE_BYTES = 12_000_000
_MOST_PIXELS = 80_000_000
_FILES_NAMED = 50


@dataclass
class Answer:
    texts: list[str]
    is_error: bool = False
    images: list[tuple[str, str]] = field(default_factory=list)  # MIME type and base64.


def fitted(picture: Attachment) -> tuple[str, bytes] | None:
    """The picture within the limits. None if it is broken, as a provider would refuse the whole request."""
    try:
        image: Image.Image = Image.open(io.BytesIO(picture.data), formats=("PNG", "JPEG", "GIF", "WEBP"))
        if image.width * image.height > _MOST_PIXELS:
            return None
        image.load()
        if (
            max(image.size) <= _LONGEST_SIDE
            and len(picture.data) <= _LARGEST_IMAGE
            and not getattr(image, "is_animated", False)
        ):
            return Image.MIME[image.format or ""], picture.data
        if image.mode.startswith("I"):  # 16 bits a pixel, which a plain conversion would clip to white.
            image = image.point(lambda value: value / 256)
        image = image.convert("RGBA")
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    except Exception:  # Pillow raises many kinds of error for bad data.
        return None
    for kind, quality in (("png", 0), ("jpeg", 85), ("jpeg", 40)):
        image.save(file := io.BytesIO(), kind, quality=quality, compress_level=3)
        if file.tell() <= _LARGEST_IMAGE:
            return f"image/{kind}", file.getvalue()
    return None


def answer(result: Result, budget: float, *, session: bool) -> Answer:
    """This blocks while pictures are scaled."""
    text = result.output or "[The cell ran, and printed nothing.]"
    images: list[tuple[str, str]] = []
    named, room = [], _MOST_IMAGE_BYTES
    for attachment in result.attachments:
        is_picture = attachment.mime_type.startswith("image/")
        picture = fitted(attachment) if is_picture and len(images) < _MOST_IMAGES and room > 0 else None
        if picture:
            room -= len(picture[1])
            images.append((picture[0], base64.b64encode(picture[1]).decode()))
        if not picture or attachment.name not in text:
            shown = "" if not is_picture else ", shown below" if picture else ", not shown"
            named.append(f"{attachment.name!r} ({size_text(len(attachment.data))}{shown})")
    if named:
        more = f" and {len(named) - _FILES_NAMED:,} more" if len(named) > _FILES_NAMED else ""
        text = f"{text.rstrip()}\n[Files: {', '.join(named[:_FILES_NAMED])}{more}]"
    if result.status == Status.TIMEOUT:
        state = "" if session else "No variable or file is kept for the next call. "
        advice = f"{state}Split the work into cells of under {safe_seconds(budget)} seconds each, or make it faster."
        return Answer([TIMEOUT_MARKER, f"{text.rstrip()}\n{advice}"], True, images)
    if text.strip() in (
        "",
        TIMEOUT_MARKER,
    ):  # Providers refuse a blank block, and a cell must not pass for a timeout.
        text = f"[The cell printed {text!r}.]"
    return Answer([text], result.status != Status.OK, images)
