"""Pictures from matplotlib, Pillow and plotly.

A picture that is both saved and shown is shown with the saved bytes. It is then drawn once, and the
host can tell that the display and the file are the same.
"""

import contextlib
import functools
import io
import logging
import os
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display, publish_display_data

_CJK_FAMILY = "Noto Sans CJK SC"
_FILE_BACKENDS = ("agg", "pdf", "pgf", "ps", "svg", "template")
_LARGEST_DISPLAY = 16 * 2**20


@dataclass
class _Picture:
    """What is known of a figure since it last changed."""

    bundle: dict[str, bytes] | None = None
    shown: bool = False
    in_memory: bool = False  # Saved to a buffer, for the cell to hand on in its own way.
    handle: Any = None


_pictures: weakref.WeakKeyDictionary[Any, _Picture] = weakref.WeakKeyDictionary()
_last_closed: list[Any] = []


def _formatter() -> Any:
    shell: Any = get_ipython()
    return shell.display_formatter


def _picture(figure: Any) -> _Picture:
    if figure.stale or figure not in _pictures:
        _pictures[figure] = _Picture()
    return _pictures[figure]


def _saved_bundle(target: Any) -> dict[str, bytes] | None:
    data = b""
    if isinstance(target, io.BytesIO):
        data = target.getvalue()
    elif isinstance(target, str | os.PathLike):
        paths = (Path(target), Path(f"{os.fspath(target)}.png"))
        data = next((path.read_bytes() for path in paths if path.is_file()), b"")
    kind = "png" if data.startswith(b"\x89PNG") else "jpeg" if data.startswith(b"\xff\xd8") else None
    return {f"image/{kind}": data} if kind and len(data) < _LARGEST_DISPLAY else None


def _bundle(figure: Any, **_: Any) -> dict[str, bytes] | None:
    if not _is_drawn_on(figure):
        return None
    picture = _picture(figure)
    if picture.bundle is None:
        options = {"format": "png", "bbox_inches": "tight", "pil_kwargs": {"compress_level": 3}}
        figure.savefig(io.BytesIO(), **options)
        picture = _picture(figure)
    picture.shown = True
    return picture.bundle


def _show(figure: Any, *_: Any, **__: Any) -> None:
    if _is_drawn_on(figure) and not _picture(figure).shown:
        _bundle(figure)  # Here a failure to draw is the cell's error. In a formatter it would be a warning.
        _picture(figure).handle = display(figure, display_id=True)


def _is_drawn_on(figure: Any) -> bool:
    return len(figure.get_children()) > 1


def adapt_figure(module: Any) -> None:
    save = module.Figure.savefig

    @functools.wraps(save)
    def savefig(figure: Any, fname: Any, **options: Any) -> None:
        picture = _picture(figure)
        save(figure, fname, **options)
        figure.stale = False
        picture.in_memory |= isinstance(fname, io.BytesIO)
        if bundle := _saved_bundle(fname):
            picture.bundle = bundle
            if picture.handle:
                picture.handle.update(figure)

    module.Figure.savefig, module.Figure.show = savefig, _show
    _formatter().mimebundle_formatter.for_type(module.Figure, _bundle)


def _close_all(pyplot: Any, *, asked: bool) -> None:
    managers = sorted(pyplot._pylab_helpers.Gcf.get_all_fig_managers(), key=lambda manager: manager.num)
    if managers:
        _last_closed[:] = [pyplot.gcf()]
    try:
        for manager in managers:
            if asked or not _picture(manager.canvas.figure).in_memory:
                _show(manager.canvas.figure)
    finally:
        pyplot.close("all")


def show_the_rest() -> None:
    """At the end of a cell, as in a notebook."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        _close_all(pyplot, asked=False)


def adapt_pyplot(pyplot: Any) -> None:
    switch, save = pyplot.switch_backend, pyplot.savefig

    @functools.wraps(pyplot.show)
    def show(*_: Any, **__: Any) -> None:
        _close_all(pyplot, asked=True)

    @functools.wraps(switch)
    def switch_backend(newbackend: Any) -> None:
        switch(newbackend if str(newbackend).lower() in _FILE_BACKENDS else "agg")

    @functools.wraps(save)
    def savefig(*arguments: Any, **options: Any) -> None:
        # With no screen, a script's figure is still there to save after show().
        if _last_closed and not (pyplot.get_fignums() and _is_drawn_on(pyplot.gcf())):
            _last_closed[0].savefig(*arguments, **options)
        else:
            pyplot.gcf().savefig(*arguments, **options)

    pyplot.show, pyplot.switch_backend, pyplot.savefig, pyplot.pause = (
        show,
        switch_backend,
        savefig,
        time.sleep,
    )
    pyplot.install_repl_displayhook = lambda: None


def adapt_fonts(module: Any) -> None:
    """Any font that is named falls back, without a word, to DejaVu and then to one with CJK glyphs."""
    find = module.FontManager._find_fonts_by_props
    fallbacks = [
        font.fname
        for family in ("DejaVu Sans", _CJK_FAMILY)
        for font in [
            font
            for font in module.fontManager.ttflist
            if font.name == family and font.style == "normal" and font.weight != 700
        ][:1]
    ]

    def find_with_fallbacks(*arguments: Any, **options: Any) -> list[Any]:
        return [*find(*arguments, **options), *fallbacks]

    module.FontManager._find_fonts_by_props = find_with_fallbacks
    logging.getLogger(module.__name__).addFilter(lambda record: "findfont" not in str(record.msg))


def warm_up() -> None:
    pyplot = sys.modules["matplotlib.pyplot"]
    figure, axes = pyplot.subplots()
    axes.plot([1, 2], label="line")
    axes.bar(["a", "b"], [1, 2])
    axes.set(title="title", xlabel="x")
    axes.legend()
    figure.tight_layout()
    _formatter().format(figure)
    pyplot.close(figure)


def adapt_pillow(module: Any) -> None:
    save, encode = module.Image.save, module.Image._repr_png_
    saved_as: dict[int, Any] = {}

    @functools.wraps(save)
    def save_and_note(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str | os.PathLike):
            saved_as[id(image)] = os.path.abspath(fp)
            weakref.finalize(image, saved_as.pop, id(image), None)

    def png(image: Any) -> bytes | None:
        with contextlib.suppress(KeyError, OSError):
            path = saved_as.get(id(image)) or vars(image)["filename"]
            with module.open(path) as saved:
                if saved.format == "PNG" and (saved.size, saved.tobytes()) == (image.size, image.tobytes()):
                    return Path(path).read_bytes()
        encoded: bytes | None = encode(image) or encode(image.convert("RGB"))
        return encoded

    module.Image.save, module.Image._repr_png_ = save_and_note, png
    module.Image._repr_jpeg_ = lambda _: None
    module.Image.show = lambda image, title=None: display(image)


def adapt_plotly(module: Any) -> None:
    def show(fig: Any, *_: Any, **__: Any) -> None:
        plotly_io = sys.modules["plotly.io"]
        bundle = module.PlotlyRenderer().to_mimebundle(module.validate_coerce_fig_to_dict(fig, False))
        bundle["text/html"] = plotly_io.to_html(fig, include_plotlyjs="cdn", validate=False)
        publish_display_data(bundle | {"text/plain": "<plotly figure>"})

    module.show = show
    module.renderers.default = "plotly_mimetype"
    module.renderers.render_on_display = True
