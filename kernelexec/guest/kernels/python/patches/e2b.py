"""What programs written for E2B's sandboxes count on. Only a kernel that serves its protocol is given these."""

import functools
import os
import sys
from typing import Any

from IPython.display import display


def show_saved_pictures(module: Any) -> None:
    original_save = module.Image.save

    @functools.wraps(original_save)
    def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        original_save(image, fp, *arguments, **options)
        # matplotlib saves through Pillow, and shows its figures by itself.
        is_a_figure = sys._getframe(1).f_globals.get("__name__", "").startswith("matplotlib.")
        if isinstance(fp, str | os.PathLike) and not is_a_figure:
            display(image)

    module.Image.save = save


def accept_labels_of_boxes(pyplot: Any) -> None:
    """E2B has a matplotlib from before 3.11, in which `tick_labels` could still be called `labels`."""
    for owner in (pyplot, pyplot.Axes):
        owner.boxplot = _with_labels(owner.boxplot)


def _with_labels(original: Any) -> Any:
    @functools.wraps(original)
    def boxplot(*arguments: Any, **options: Any) -> Any:
        if "labels" in options:
            options["tick_labels"] = options.pop("labels")
        return original(*arguments, **options)

    return boxplot


PATCHES = {"PIL.Image": show_saved_pictures, "matplotlib.pyplot": accept_labels_of_boxes}
