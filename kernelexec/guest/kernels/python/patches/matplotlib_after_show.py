"""matplotlib: what becomes of a figure after `plt.show()`.

The rule: the next plot starts a new figure, and saving before then saves the shown figure, with the
changes made since.

A title after `show()` may be for either figure, and only what follows tells which. So pyplot makes a new
figure as it does in a notebook, and the changes to it are noted. If it is saved with nothing plotted
on it, they are made again on the shown figure.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

# Beside the setters, the methods of Figure and Axes that change a plot and do not make one.
_CHANGES = frozenset({
    "annotate", "arrow", "autofmt_xdate", "autoscale", "axhline", "axhspan", "axis", "axline", "axvline",
    "axvspan", "bar_label", "grid", "hlines", "invert_xaxis", "invert_yaxis", "legend", "locator_params",
    "margins", "minorticks_off", "minorticks_on", "subplots_adjust", "suptitle", "supxlabel", "supylabel",
    "text", "tick_params", "ticklabel_format", "tight_layout", "vlines",
})  # fmt: skip
_shown: dict[Any, Any] = {}  # The figures that were closed last, by number, with the current one last.
_successors: dict[Any, "_Successor"] = {}  # By their figures.


def _pyplot() -> Any:
    return sys.modules["matplotlib.pyplot"]


def replace(module: Any, function: Callable[..., Any]) -> None:
    """Put `function` in the place of the module's own of that name, keeping its signature and help."""
    setattr(module, function.__name__, functools.wraps(getattr(module, function.__name__))(function))


def _change_names(owner: Any) -> list[str]:
    return [name for name in dir(type(owner)) if name == "set" or name.startswith("set_") or name in _CHANGES]


class _Hook:
    """An attribute that hides one object's method. In a copy or a pickle, it is the method again."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner = owner
        self._name = name
        self._around = around

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self._owner), self._name).__get__(self._owner)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._around(self._owner, self._name, self.__wrapped__, arguments, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)


class _Successor:
    """The figure that pyplot has made in the place of a shown one, and the changes made to it."""

    def __init__(self, figure: Any, shown: Any) -> None:
        self.figure = figure
        self.shown = shown
        self._changes: list[Callable[[], object]] = []
        self._in_change = False
        self._hooked: list[Any] = []
        self._unplotted = self._artists()
        self._hook(figure)
        figure.gca = _Hook(figure, "gca", self._around_gca)
        _successors[figure] = self

    def _artists(self) -> set[Any]:
        return {child for parent in (self.figure, *self.figure.axes) for child in parent.get_children()}

    @property
    def is_plotted_on(self) -> bool:
        if not self._in_change and not self._artists() <= self._unplotted:
            self.release()
        return self.figure not in _successors

    def _hook(self, owner: Any) -> None:
        self._hooked.append(owner)
        for name in _change_names(owner):
            setattr(owner, name, _Hook(owner, name, self._around_method))

    def release(self) -> None:
        _successors.pop(self.figure, None)
        for owner in self._hooked:
            for name in ("gca", *_change_names(owner)):
                vars(owner).pop(name, None)
        self._hooked.clear()

    def _around_gca(self, _owner: Any, _name: str, gca: Any, arguments: Any, options: Any) -> Any:
        makes_axes = not self.figure.axes and not self.is_plotted_on
        axes = gca(*arguments, **options)
        if makes_axes:
            self._hook(axes)
            self._unplotted = self._artists()
        return axes

    def _around_method(self, owner: Any, name: str, method: Any, arguments: Any, options: Any) -> Any:
        def on_shown() -> None:
            target = self.shown if owner is self.figure else self.shown.gca()
            getattr(target, name)(*arguments, **options)

        return self.change(functools.partial(method, *arguments, **options), on_shown)

    def change(self, now: Callable[[], Any], on_shown: Callable[[], object]) -> Any:
        if self._in_change or self.is_plotted_on:
            return now()
        self._in_change = True
        try:
            with warnings.catch_warnings(action="ignore"):  # Such as that there is nothing for a legend.
                value = now()
        finally:
            self._in_change = False
        self._unplotted = self._artists()
        self._changes.append(on_shown)
        return value

    def hand_back(self) -> None:
        """Make the changes on the shown figure, and leave pyplot with no figure in its place."""
        _pyplot().close(self.figure)
        changes, self._changes = self._changes, []
        with _as_current(self.shown):
            for change in changes:
                change()


def _unplotted_successor(figure: Any) -> _Successor | None:
    successor = _successors.get(figure)
    return successor if successor and not successor.is_plotted_on else None


@contextlib.contextmanager
def _as_current(figure: Any) -> Iterator[None]:
    """Make a closed figure pyplot's only one for a while, as an open one may have taken its number."""
    pyplot = _pyplot()
    managers = pyplot._pylab_helpers.Gcf.figs
    others = dict(managers)
    managers.clear()
    try:
        pyplot.figure(figure)
        yield
    finally:
        pyplot.close(figure)
        managers.update(others)


def remember_open_figures(pyplot: Any) -> list[Any]:
    """Note the figures that are about to be shown and closed, and return them in order."""
    managers = pyplot._pylab_helpers.Gcf.get_all_fig_managers()
    if not managers:
        return []
    for successor in list(_successors.values()):
        successor.release()
    _shown.clear()
    _shown.update({manager.num: manager.canvas.figure for manager in managers})
    return [_shown[number] for number in sorted(_shown)]


def figure_to_save(figure: Any) -> Any:
    successor = _unplotted_successor(figure)
    if not successor:
        return figure
    successor.hand_back()
    return successor.shown


def patch_pyplot(pyplot: Any) -> None:
    original_gcf = pyplot.gcf
    original_figure = pyplot.figure

    def gcf() -> Any:
        if _shown and not pyplot.get_fignums():
            _Successor(original_gcf(), next(reversed(_shown.values())))
        return original_gcf()

    def figure(*arguments: Any, **options: Any) -> Any:
        number = arguments[0] if arguments else options.get("num")
        reopens = isinstance(number, int) and number in _shown and not pyplot.fignum_exists(number)
        made = original_figure(*arguments, **options)
        if reopens:
            _Successor(made, _shown[number])
        return made

    replace(pyplot, gcf)
    replace(pyplot, figure)
    for name in ("xticks", "yticks"):
        _note_as_one_change(pyplot, getattr(pyplot, name))
    for name in ("colorbar", "clim"):
        _reopen_shown_figure_for(pyplot, getattr(pyplot, name))


def _note_as_one_change(pyplot: Any, original: Any) -> None:
    """For the functions that change a plot through more than the methods of its axes."""

    @functools.wraps(original)
    def function(*arguments: Any, **options: Any) -> Any:
        call = functools.partial(original, *arguments, **options)
        successor = _unplotted_successor(pyplot.gcf())
        return successor.change(call, call) if successor else call()

    setattr(pyplot, original.__name__, function)


def _reopen_shown_figure_for(pyplot: Any, original: Any) -> None:
    """For the functions that need a plotted image, and so cannot be meant for the next figure."""

    @functools.wraps(original)
    def function(*arguments: Any, **options: Any) -> Any:
        successor = _unplotted_successor(pyplot.gcf())
        if successor:
            successor.hand_back()
            pyplot.figure(successor.shown)
        return original(*arguments, **options)

    setattr(pyplot, original.__name__, function)


def patch_pdf(module: Any) -> None:
    original = module.PdfPages.savefig

    def savefig(pages: Any, figure: Any = None, **options: Any) -> None:  # Its own does not ask pyplot.
        original(pages, _pyplot().gcf() if figure is None and _shown else figure, **options)

    replace(module.PdfPages, savefig)


def patch_animation(module: Any) -> None:
    original = module.Animation.save

    def save(animation: Any, *arguments: Any, **options: Any) -> None:  # Its frames may draw through pyplot.
        figure = animation._fig
        with _as_current(figure) if figure in _shown.values() else contextlib.nullcontext():
            original(animation, *arguments, **options)

    replace(module.Animation, save)
