"""Pillow. A picture is shown with the bytes of its file, so that the host can tell that they are the same."""

import contextlib
import functools
import os
import weakref
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython


def patch_image(module: Any) -> None:
    original_save = module.Image.save
    encode_png = module.Image._repr_png_
    saved_as: dict[int, Any] = {}  # By id, as a picture cannot be hashed.

    @functools.wraps(original_save)
    def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        original_save(image, fp, *arguments, **options)
        if isinstance(fp, str | os.PathLike):
            saved_as[id(image)] = os.path.abspath(fp)
            weakref.finalize(image, saved_as.pop, id(image), None)

    def png(image: Any) -> bytes | None:
        with contextlib.suppress(KeyError, OSError):  # It has no file.
            path = saved_as.get(id(image)) or vars(image)["filename"]
            with module.open(path) as saved:
                if saved.format == "PNG" and (saved.size, saved.tobytes()) == (image.size, image.tobytes()):
                    return Path(path).read_bytes()
        encoded: bytes | None = encode_png(image) or encode_png(image.convert("RGB"))
        return encoded

    module.Image.save = save
    shell: Any = get_ipython()
    formatters = shell.display_formatter.formatters
    formatters["image/png"].for_type(module.Image, png)
    formatters["image/jpeg"].for_type(module.Image, lambda _: None)  # One form is enough.
