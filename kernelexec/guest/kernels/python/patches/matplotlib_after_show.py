"""matplotlib: what becomes of a figure after `plt.show()`.

The rule: the next plot starts a new figure, and saving before then saves the shown figure, with the
changes made since.

A title after `show()` may be for either figure, and only what follows tells which. So pyplot makes a new
figure as it does in a notebook, and the changes to it are noted. If it is saved with nothing plotted
on it, they are made again on the shown figure. A question about it, such as `plt.ylim()`, can only be
about the shown figure, and is answered from there.
"""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Beside the setters, the methods of Figure and Axes that change a plot and do not make one.
_CHANGES = frozenset({
    "annotate", "arrow", "autofmt_xdate", "autoscale", "axhline", "axhspan", "axis", "axline", "axvline",
    "axvspan", "bar_label", "grid", "invert_xaxis", "invert_yaxis", "legend", "locator_params",
    "margins", "minorticks_off", "minorticks_on", "subplots_adjust", "suptitle", "supxlabel", "supylabel",
    "text", "tick_params", "ticklabel_format", "tight_layout",
})  # fmt: skip
# What these set is a step of some plot, or of a change that is noted as a whole.
_PLOTTING_MODULES = (
    "matplotlib.axes",
    "matplotlib.axis",
    "matplotlib.category",
    "matplotlib.dates",
    "matplotlib.scale",
)
_OWN_FOLDER = os.path.dirname(__file__)
_shown: dict[Any, Any] = {}  # The figures that were closed last, by number, with the current one last.
_changed_since_shown: list[Any] = []  # The next `show()` shows these again.
_successors: dict[Any, "_Successor"] = {}  # By their figures.


def _pyplot() -> Any:
    return sys.modules["matplotlib.pyplot"]


def replace(module: Any, function: Callable[..., Any]) -> None:
    """Put `function` in the place of the module's own of that name, keeping its signature and help."""
    setattr(module, function.__name__, functools.wraps(getattr(module, function.__name__))(function))


def _hooked_names(owner: Any) -> list[str]:
    return [name for name in dir(type(owner)) if name == "set" or name.startswith(("set_", "get_")) or name in _CHANGES]


def _is_users_question(frame: FrameType) -> bool:
    """Plotting asks about the axes too, and must hear of the new ones. pyplot's `xlim` and its like only pass on."""
    if frame.f_globals.get("__name__") == "matplotlib.pyplot":
        return frame.f_code.co_name in ("xlim", "ylim")
    return "packages/" not in frame.f_code.co_filename and not frame.f_code.co_filename.startswith(_OWN_FOLDER)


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
        if self._name.startswith("get_") and not _is_users_question(sys._getframe(1)):
            return self.__wrapped__(*arguments, **options)
        return self._around(self._name, self.__wrapped__, arguments, options)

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
        self._hook(figure, lambda: shown)
        figure.gca = _Hook(figure, "gca", self._around_gca)
        _successors[figure] = self

    def _artists(self) -> set[Any]:
        return {child for parent in (self.figure, *self.figure.get_axes()) for child in parent.get_children()}

    @property
    def is_plotted_on(self) -> bool:
        if not self._in_change and not self._artists() <= self._unplotted:
            self.release()
        return self.figure not in _successors

    def _hook(self, owner: Any, counterpart: Callable[[], Any]) -> None:
        """`counterpart` gives the shown figure's object that `owner` stands for."""
        self._hooked.append(owner)
        around = functools.partial(self._around_method, counterpart)
        for name in _hooked_names(owner):
            setattr(owner, name, _Hook(owner, name, around))

    def release(self) -> None:
        _successors.pop(self.figure, None)
        for owner in self._hooked:
            for name in ("gca", *_hooked_names(owner)):
                vars(owner).pop(name, None)
        self._hooked.clear()

    def _around_gca(self, _name: str, gca: Any, arguments: Any, options: Any) -> Any:
        makes_axes = not self.figure.get_axes() and not self.is_plotted_on
        axes = gca(*arguments, **options)
        if makes_axes:
            self._hook(axes, self.shown.gca)
            self._hook(axes.xaxis, lambda: self.shown.gca().xaxis)
            self._hook(axes.yaxis, lambda: self.shown.gca().yaxis)
            for side, spine in axes.spines.items():
                self._hook(spine, functools.partial(self._shown_spine, side))
            self._unplotted = self._artists()
        return axes

    def _shown_spine(self, side: str) -> Any:
        return self.shown.gca().spines[side]

    def _around_method(
        self, counterpart: Callable[[], Any], name: str, method: Any, arguments: Any, options: Any
    ) -> Any:
        def on_shown() -> Any:
            return getattr(counterpart(), name)(*arguments, **options)

        if not name.startswith("get_"):
            is_matplotlibs_own = sys._getframe(2).f_globals.get("__name__", "").startswith(_PLOTTING_MODULES)
            call = functools.partial(method, *arguments, **options)
            return call() if is_matplotlibs_own else self.change(call, on_shown)
        if self.is_plotted_on:
            return method(*arguments, **options)
        self.catch_up()
        return on_shown()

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

    def catch_up(self) -> None:
        """Make the changes so far on the shown figure too."""
        changes, self._changes = self._changes, []
        if changes:
            with _as_current(self.shown):
                for change in changes:
                    change()

    def hand_back(self) -> None:
        """Make the changes on the shown figure, and leave pyplot with no figure in its place."""
        _pyplot().close(self.figure)
        self.catch_up()
        if self.shown.stale:
            _changed_since_shown[:] = [self.shown]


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


def take_changed_figures() -> list[Any]:
    figures = list(_changed_since_shown)
    _changed_since_shown.clear()
    return figures


def patch_figure(module: Any) -> None:
    own_axes = module.Figure.axes.fget

    def axes(figure: Any) -> Any:
        """For `plt.gcf().axes[0]`, and for seaborn's `despine`."""
        found = own_axes(figure)
        if found or figure not in _successors or sys._getframe(1).f_globals["__name__"].startswith("matplotlib"):
            return found
        return _successors[figure].shown.axes

    module.Figure.axes = property(axes)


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
        named = [shown for key, shown in _shown.items() if number and number in (key, shown.get_label())]
        reopens = named and not pyplot.fignum_exists(number)
        made = original_figure(*arguments, **options)
        if reopens:
            _Successor(made, named[0])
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
        if successor and not arguments and not options:  # A question.
            successor.catch_up()
            with _as_current(successor.shown):
                return call()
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
