"""Bokeh, which would open a browser, or send a plot in pieces that only a notebook's page can join."""

import importlib
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display


def _page(plot: Any) -> str:
    html: str = importlib.import_module("bokeh.embed").file_html(plot, "cdn")
    return html


def patch_io(io: Any) -> None:
    save_if_asked = io.save
    state = io.state.curstate

    def show(obj: Any, *_: Any, **__: Any) -> None:
        if state().file:
            save_if_asked(obj)
        else:
            display({"text/html": _page(obj)}, raw=True)

    io.show = io.showing.show = show
    io.install_notebook_hook("jupyter", lambda *_: None, show, None, overwrite=True)
    shell: Any = get_ipython()
    shell.display_formatter.ipython_display_formatter.for_type_by_name("bokeh.models.layouts", "LayoutDOM", show)
