"""matplotlib: figures become displays, under any backend.

A figure that is both saved and shown is shown with the saved bytes. It is then drawn once, and the
host can tell that the display and the file are the same.
"""

import atexit
import functools
import io
import os
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.pylabtools import print_figure, retina_figure
from IPython.display import display

from . import matplotlib_after_show as after_show

_FILE_BACKENDS = ("agg", "pdf", "pgf", "ps", "svg", "template")
_LARGEST_DISPLAY = 16 * 2**20
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg"}
_INLINE_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "svg": "image/svg+xml", "pdf": "application/pdf"}
_INLINE_ALIASES = {"jpg": "jpeg", "png2x": "retina"}


@dataclass
class _Picture:
    """What is known of a figure since it last changed."""

    bundle: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    shown: bool = False
    in_memory: bool = False  # Saved to a buffer, for the cell to hand on in its own way.
    handle: Any = None


_pictures: weakref.WeakKeyDictionary[Any, _Picture] = weakref.WeakKeyDictionary()


def _shell() -> Any:
    return get_ipython()


def _picture(figure: Any) -> _Picture:
    if figure.stale or figure not in _pictures:
        _pictures[figure] = _Picture()
    return _pictures[figure]


def _is_drawn_on(figure: Any) -> bool:
    return len(figure.get_children()) > 1  # Every figure has its background.


def _saved_bundle(target: Any) -> dict[str, bytes] | None:
    data = b""
    if isinstance(target, io.BytesIO):
        data = target.getvalue()
    elif isinstance(target, str | os.PathLike):
        paths = (Path(target), Path(f"{os.fspath(target)}.png"))
        data = next((path.read_bytes() for path in paths if path.is_file()), b"")
    for signature, mime_type in _SIGNATURES.items():
        if data.startswith(signature) and len(data) < _LARGEST_DISPLAY:
            return {mime_type: data}
    return None


def _inline_formats() -> set[str]:
    """What `%config InlineBackend.figure_format` or `figure_formats` asks for."""
    config = _shell().config.get("InlineBackend", {})
    asked = config.get("figure_format") or config.get("figure_formats") or "png"
    return {_INLINE_ALIASES.get(name, name) for name in ([asked] if isinstance(asked, str) else asked)}


def _render(figure: Any) -> _Picture:
    picture = _picture(figure)
    formats = _inline_formats()
    if picture.bundle and formats == {"png"}:
        return picture
    options = {
        "bbox_inches": "tight",
        **_shell().config.get("InlineBackend", {}).get("print_figure_kwargs", {}),
    }
    bundle: dict[str, Any] = {}
    for name in sorted(formats):
        if name == "png":
            buffer = io.BytesIO()
            figure.canvas.print_figure(buffer, format="png", pil_kwargs={"compress_level": 3}, **options)
            bundle["image/png"] = buffer.getvalue()
        elif name == "retina":
            bundle["image/png"], size = retina_figure(figure, **options)
            picture.metadata = {"image/png": size}
        else:
            bundle[_INLINE_TYPES[name]] = print_figure(figure, name, **options)
    picture.bundle = bundle
    _keep(figure, picture)
    return picture


def _keep(figure: Any, picture: _Picture) -> None:
    """Writing a figure out marks it as changed, which it is not."""
    figure.stale = False
    _pictures[figure] = picture


def _has_own_formatter(figure: Any) -> bool:
    """`set_matplotlib_formats` registers these."""
    formatters = _shell().display_formatter.formatters
    return any(type(figure) in formatters[mime_type] for mime_type in _INLINE_TYPES.values())


def _bundle(figure: Any, **_: Any) -> Any:
    if not _is_drawn_on(figure) or _has_own_formatter(figure):
        return None
    picture = _render(figure)
    picture.shown = True
    return picture.bundle, picture.metadata or {}


def _show(figure: Any, *_: Any, **__: Any) -> None:
    if not _is_drawn_on(figure) or _picture(figure).shown:
        return
    try:
        _bundle(figure)
    except Exception as error:  # A script with no screen would never have drawn it, so the cell goes on.
        reason = f"[A figure could not be drawn. {type(error).__name__}: {str(error).strip()}]"
        display({"text/plain": reason}, raw=True)
    else:
        _picture(figure).handle = display(figure, display_id=True)


def _show_and_close_all(pyplot: Any, *, asked: bool) -> None:
    changed = after_show.take_changed_figures()
    figures = (changed if asked else []) + after_show.remember_open_figures(pyplot)
    try:
        for figure in figures:
            if asked or not _picture(figure).in_memory:
                _show(figure)
    finally:
        pyplot.close("all")


def show_open_figures() -> None:
    """At the end of a cell, as in a notebook."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        _show_and_close_all(pyplot, asked=False)


def patch_figure(module: Any) -> None:
    original_save = module.Figure.savefig
    original_draw = module.Figure.draw

    @functools.wraps(original_draw)
    def draw(figure: Any, renderer: Any) -> None:
        if figure.stale:  # Drawing clears this, the only sign that the picture has changed.
            _pictures.pop(figure, None)
        original_draw(figure, renderer)

    @functools.wraps(original_save)
    def savefig(figure: Any, fname: Any, **options: Any) -> None:
        figure = after_show.figure_to_save(figure)
        picture = _picture(figure)
        original_save(figure, fname, **options)
        _keep(figure, picture)
        picture.in_memory |= isinstance(fname, io.BytesIO)
        bundle = _saved_bundle(fname)
        if bundle and _inline_formats() == {"png"}:
            picture.bundle = bundle
            if picture.handle:
                picture.handle.update(figure)

    module.Figure.savefig = savefig
    module.Figure.draw = draw
    module.Figure.show = _show
    after_show.patch_figure(module)
    _shell().display_formatter.mimebundle_formatter.for_type(module.Figure, _bundle)


def patch_pyplot(pyplot: Any) -> None:
    original_switch = pyplot.switch_backend

    def show(*_: Any, **__: Any) -> None:
        _show_and_close_all(pyplot, asked=True)

    def switch_backend(newbackend: Any) -> None:  # There is no screen for the others.
        original_switch(newbackend if str(newbackend).lower() in _FILE_BACKENDS else "agg")

    def savefig(*arguments: Any, **options: Any) -> None:  # pyplot's own draws the figure a second time.
        pyplot.gcf().savefig(*arguments, **options)

    def pause(interval: float) -> None:  # pyplot's own shows, and so would close, the figure.
        time.sleep(max(0, interval))

    for replacement in (show, switch_backend, savefig, pause):
        after_show.replace(pyplot, replacement)
    pyplot.install_repl_displayhook = lambda: None  # It would redraw every figure after each cell.
    atexit.unregister(pyplot._pylab_helpers.Gcf.destroy_all)  # At a deadline, figures are shown after that.
    after_show.patch_pyplot(pyplot)


def warm_up(pyplot: Any) -> None:
    figure, axes = pyplot.subplots()
    axes.plot([1, 2], label="line")
    axes.bar(["a", "b"], [1, 2])
    axes.set(title="title", xlabel="x")
    axes.legend()
    figure.tight_layout()
    _shell().display_formatter.format(figure)
    pyplot.close(figure)
    pyplot._backend_mod = None  # A script has none until its first figure.


def read_configuration(matplotlib: Any) -> None:
    """Honour a matplotlibrc in the workspace, and variables that the cell has set before its import."""
    path = matplotlib.matplotlib_fname()
    if not path.startswith(matplotlib.get_data_path()):
        matplotlib.rc_file(path)
        matplotlib.rcParamsOrig.update(matplotlib.rcParams)
    if os.environ.get("MPLBACKEND"):
        matplotlib.rcParams["backend"] = os.environ["MPLBACKEND"]
