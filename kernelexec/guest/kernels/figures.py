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
_implicit: weakref.WeakSet[Any] = weakref.WeakSet()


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
        _implicit.discard(figure)  # It is being shown as itself.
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
    save, draw = module.Figure.savefig, module.Figure.draw

    @functools.wraps(draw)
    def draw_and_forget(figure: Any, renderer: Any) -> None:
        if figure.stale:  # Drawing clears this, the only sign that the picture has changed.
            _pictures.pop(figure, None)
        draw(figure, renderer)

    @functools.wraps(save)
    def savefig(figure: Any, fname: Any, **options: Any) -> None:
        picture = _picture(figure := _meant(figure))
        save(figure, fname, **options)
        figure.stale, _pictures[figure] = False, picture
        picture.in_memory |= isinstance(fname, io.BytesIO)
        if bundle := _saved_bundle(fname):
            picture.bundle = bundle
            if picture.handle:
                picture.handle.update(figure)

    module.Figure.savefig, module.Figure.show, module.Figure.draw = savefig, _show, draw_and_forget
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


def _has_content(figure: Any) -> bool:
    """More than empty axes and their labels."""
    beside_axes = len(figure.get_children()) > 1 + len(figure.axes)
    return beside_axes or any(
        axes.has_data() or axes.texts or axes.tables or axes.artists for axes in figure.axes
    )


def _meant(figure: Any) -> Any:
    """With no screen, a script's figure is still there after show(). Here it was closed, so a blank one
    that pyplot has made in its place stands for it, and passes on its labels."""
    if figure not in _implicit or not _last_closed or _has_content(figure):
        return figure
    for axes in figure.axes[:1]:
        labels = {"title": axes.get_title(), "xlabel": axes.get_xlabel(), "ylabel": axes.get_ylabel()}
        _last_closed[0].gca().set(**{name: text for name, text in labels.items() if text})
    sys.modules["matplotlib.pyplot"].close(figure)
    return _last_closed[0]


def adapt_pyplot(pyplot: Any) -> None:
    switch, current, current_image = pyplot.switch_backend, pyplot.gcf, pyplot.gci

    def show(*_: Any, **__: Any) -> None:
        _close_all(pyplot, asked=True)

    def switch_backend(newbackend: Any) -> None:
        switch(newbackend if str(newbackend).lower() in _FILE_BACKENDS else "agg")

    def gcf() -> Any:
        if not pyplot.get_fignums():
            _implicit.add(current())
        return current()

    def gci() -> Any:
        if _last_closed and not pyplot.get_fignums():  # For colorbar() after show().
            pyplot.figure(_last_closed[0])
        return current_image()

    def savefig(*arguments: Any, **options: Any) -> None:
        gcf().savefig(*arguments, **options)

    def pause(interval: float) -> None:
        time.sleep(max(0, interval))

    replacement: Any
    for replacement in (show, switch_backend, gcf, gci, savefig, pause):
        setattr(
            pyplot, replacement.__name__, functools.wraps(getattr(pyplot, replacement.__name__))(replacement)
        )
    pyplot.install_repl_displayhook = lambda: None


def adapt_pdf(module: Any) -> None:
    save = module.PdfPages.savefig

    @functools.wraps(save)
    def savefig(pages: Any, figure: Any = None, **options: Any) -> None:
        if figure is None and _last_closed and not sys.modules["matplotlib.pyplot"].get_fignums():
            figure = _last_closed[0]
        save(pages, figure, **options)

    module.PdfPages.savefig = savefig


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
