"""Turns the pages that R's default device has finished into displays."""

import base64
import contextlib
import ctypes
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

FOLDER = Path("/run/r-pages")
# In a PNG, the chunk after the header: a palette of one colour.
_BLANK_PALETTE, _FIRST_CHUNK = b"\0\0\0\3PLTE", slice(33, 41)


class Pages:
    def __init__(self, saved_copies: Callable[[str], list[Path]]) -> None:
        """`saved_copies` gives the files that the cell saved with the same plot as a page."""
        self._saved_copies = saved_copies
        self._restored_page = ""
        self._drawn: set[int] = set()  # The hashes of the pages since the last one was restored.
        self._drawn_before: set[int] = set()

    def note_restored(self, name: str) -> None:
        """The last cell's plot has been drawn again on this page, which is shown only if it is added to."""
        self._restored_page = name
        self._drawn_before, self._drawn = self._drawn, set()

    def finished(self) -> Iterator[dict[str, str]]:
        try:
            names = os.listdir(FOLDER)
        except OSError:  # The cell has removed it, or has left no descriptor. In that case, the pages wait for its end.
            return
        for page in sorted(FOLDER / name for name in names if name.endswith(".png")):
            data = page.read_bytes()
            if not data:  # A page is empty until it is finished.
                continue
            page.unlink()
            forms = _take_forms(page)
            is_blank = data[_FIRST_CHUNK] == _BLANK_PALETTE  # Measuring text opens a page too.
            is_repeat = page.name == self._restored_page and hash(data) in self._drawn_before
            self._drawn.add(hash(data))
            if is_blank or is_repeat:
                continue
            data = next((path.read_bytes() for path in self._saved_copies(page.name) if path.is_file()), data)
            if "image/png" in forms:
                forms["image/png"] = base64.b64encode(data).decode()
            yield {**forms, "text/plain": "plot without title"}  # As IRkernel has it.


def _take_forms(page: Path) -> dict[str, str]:
    """The types in which a page is to be shown, with their content unless it is the PNG's."""
    path = page.with_suffix(".json")
    if not path.exists():
        return {"image/png": ""}
    forms: dict[str, str] = json.loads(path.read_text())
    path.unlink()
    return forms


@ctypes.CFUNCTYPE(None)  # type: ignore[untyped-decorator]
def _forget_font_map() -> None:
    """Pango looks fonts up on a thread, which a fork does not have. A new font map starts its own."""
    with contextlib.suppress(OSError):  # Nothing has been drawn, so Pango is not loaded.
        pango = ctypes.CDLL("libpangocairo-1.0.so.0", os.RTLD_NOLOAD)
        pango.pango_cairo_font_map_set_default(None)


def prepare() -> None:
    FOLDER.mkdir(exist_ok=True)
    for left_over in FOLDER.iterdir():  # By an earlier kernel of the session.
        left_over.unlink()
    # R forks from C, so os.register_at_fork would not hear of it.
    getattr(ctypes.CDLL(None), "__register_atfork")(None, None, _forget_font_map, None)
