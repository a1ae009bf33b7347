"""Makes a cell's picture one that every provider takes."""

from __future__ import annotations

import io

from PIL import Image

_LONGEST_SIDE = 2000
_SHORTEST_USEFUL_SIDE = 200
_MOST_PIXELS = 80_000_000
_ENCODINGS = (("png", 0), ("jpeg", 85), ("jpeg", 40))  # With JPEG's quality, best first.


def fitted(data: bytes, most_bytes: int) -> tuple[str, bytes] | None:
    """The MIME type and content. None if the picture is broken, as a provider would refuse the whole request."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
        if image.width * image.height > _MOST_PIXELS:
            return None
        image.load()
        is_animated = getattr(image, "is_animated", False)
        if max(image.size) <= _LONGEST_SIDE and len(data) <= most_bytes and not is_animated:
            return Image.MIME[image.format or ""], data
        return _encoded(_flattened(image), most_bytes)
    except Exception:  # Pillow raises many kinds of error for bad data.
        return None


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits a pixel, which a plain conversion would clip to white.
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _encoded(image: Image.Image, most_bytes: int) -> tuple[str, bytes] | None:
    while True:
        for kind, quality in _ENCODINGS:
            file = io.BytesIO()
            image.save(file, kind, quality=quality, compress_level=3)
            if file.tell() <= most_bytes:
                return f"image/{kind}", file.getvalue()
        side = max(image.size) * 2 // 3
        if side < _SHORTEST_USEFUL_SIDE:
            return None
        image.thumbnail((side, side))
