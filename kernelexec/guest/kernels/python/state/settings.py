"""The process's settings: what a cell can change that is no variable, and decides what later cells do."""

import linecache
import locale
import logging
import random
import signal
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

RANDOM_STATE, WARNING_FILTERS, LOGGER_PREFIX = "random's state", "the warning filters", "the logger "
_LOGGER_FIELDS = ("level", "propagate", "disabled", "filters", "handlers")
_COLOUR_CODES = "bgrmyck"  # Seaborn's themes change what these stand for.


class Setting(NamedTuple):
    module: str  # It is saved only if this has been imported. Both functions are given it.
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _set_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    for name, current in _pandas_options(pandas).items():
        if options.get(name, current) != current:
            pandas.set_option(name, options[name])


def _pandas_options(pandas: Any) -> dict[str, Any]:
    return {name: pandas.get_option(name) for name in pandas._config.config._registered_options}


def _matplotlib_settings(matplotlib: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    parameters = {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"}
    return parameters, {code: matplotlib.colors.get_named_colors_mapping()[code] for code in _COLOUR_CODES}


def _set_matplotlib(matplotlib: Any, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
    parameters, colours = saved
    dict.update(matplotlib.rcParams, {name: value for name, value in parameters.items() if name in matplotlib.rcParams})
    for code, colour in colours.items():
        matplotlib.colors.get_named_colors_mapping()[code] = colour


def _added_colour_maps(matplotlib: Any) -> dict[str, Any]:
    registry = matplotlib.colormaps
    return {name: registry[name] for name in registry if name not in registry._builtin_cmaps}


def _add_colour_maps(matplotlib: Any, added: dict[str, Any]) -> None:
    for name in added.keys() - set(matplotlib.colormaps):
        matplotlib.colormaps.register(added[name], name=name)


def _set_numpy(numpy: Any, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
    printing, errors = saved
    numpy.set_printoptions(**printing)
    numpy.seterr(**errors)


def _set_warning_filters(_: Any, filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]


def _is_from_a_cell(handler: Any) -> bool:
    return isinstance(handler, types.FunctionType) and handler.__module__ == "__main__"


def _signal_handlers(_: Any) -> dict[int, Any]:
    handlers = {number: signal.getsignal(number) for number in range(1, signal.SIGRTMIN)}
    return {number: handler for number, handler in handlers.items() if _is_from_a_cell(handler)}


def _set_signal_handlers(_: Any, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _cell_sources(_: Any) -> dict[str, Any]:
    """For tracebacks and `inspect`. An entry with no time is one that no file stands behind."""
    return {path: entry for path, entry in linecache.cache.items() if len(entry) > 1 and entry[1] is None}


# By the name that `lost` would give. These names are part of the stored format.
SETTINGS = {
    "the cells' source": Setting("sys", _cell_sources, lambda _, sources: linecache.cache.update(sources)),
    "the recursion limit": Setting(
        "sys", lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit)
    ),
    "the limit on digits": Setting(
        "sys", lambda _: sys.get_int_max_str_digits(), lambda _, limit: sys.set_int_max_str_digits(limit)
    ),
    "sys.excepthook": Setting("sys", lambda _: sys.excepthook, lambda _, hook: setattr(sys, "excepthook", hook)),
    "the signal handlers": Setting("sys", _signal_handlers, _set_signal_handlers),
    "the locale": Setting(
        "sys", lambda _: locale.setlocale(locale.LC_ALL), lambda _, name: locale.setlocale(locale.LC_ALL, name)
    ),
    "logging.disable": Setting("sys", lambda _: logging.root.manager.disable, lambda _, level: logging.disable(level)),
    "decimal's context": Setting(
        "decimal", lambda decimal: decimal.getcontext(), lambda decimal, context: decimal.setcontext(context)
    ),
    "NumPy's options": Setting("numpy", lambda numpy: (numpy.get_printoptions(), numpy.geterr()), _set_numpy),
    "NumPy's random state": Setting(
        "numpy.random", lambda module: module.get_state(False), lambda module, state: module.set_state(state)
    ),
    "pandas' options": Setting("pandas", _pandas_options, _set_pandas_options),
    "matplotlib's settings": Setting("matplotlib", _matplotlib_settings, _set_matplotlib),
    "matplotlib's colour maps": Setting("matplotlib", _added_colour_maps, _add_colour_maps),
    "mpmath's precision": Setting(
        "mpmath", lambda mpmath: mpmath.mp.prec, lambda mpmath, bits: setattr(mpmath.mp, "prec", bits)
    ),
    "scikit-learn's settings": Setting(
        "sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, config: sklearn.set_config(**config)
    ),
    "plotly's template": Setting(
        "plotly.io._templates",
        lambda module: module.templates.default,
        lambda module, name: setattr(module.templates, "default", name),
    ),
    WARNING_FILTERS: Setting("sys", lambda _: list(warnings.filters), _set_warning_filters),
}


def read_all(random_state: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each setting's name, and what reads it. A fork has been seeded anew, so `random_state` is from before it."""
    yield RANDOM_STATE, lambda: random_state
    for name, setting in SETTINGS.items():
        if setting.module in sys.modules:
            yield name, lambda setting=setting: setting.read(sys.modules[setting.module])  # type: ignore[misc]
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger) and _is_configured(logger):
            fields = {name: getattr(logger, name) for name in _LOGGER_FIELDS}
            yield LOGGER_PREFIX + logger.name, fields.copy


def _is_configured(logger: logging.Logger) -> bool:
    has_handler = any(type(handler) is not logging.NullHandler for handler in logger.handlers)
    return bool(has_handler or logger.level or logger.filters or logger.disabled or not logger.propagate)


def write(name: str, value: Any) -> None:
    if name == RANDOM_STATE:
        random.setstate(value)
    elif name.startswith(LOGGER_PREFIX):
        logger = logging.getLogger(name.removeprefix(LOGGER_PREFIX))
        vars(logger).update(value)
        logger.setLevel(logger.level)  # Which clears what the loggers have cached.
    else:
        setting = SETTINGS[name]
        setting.write(sys.modules[setting.module], value)
