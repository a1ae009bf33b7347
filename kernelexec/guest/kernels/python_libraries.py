"""Libraries in the Python kernel: adapted as they are imported, preloaded, and made fresh in each fork."""

import contextlib
import gc
import importlib
import io
import os
import random
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import figures

_generators: list[random.Random] = []
_LOADED_CPUS = os.environ["OPENBLAS_NUM_THREADS"]


def _show_all_columns(pandas: Any) -> None:
    pandas.set_option("display.max_columns", None, "display.width", 200)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "pandas": _show_all_columns,
    "matplotlib.figure": figures.adapt_figure,
    "matplotlib.pyplot": figures.adapt_pyplot,
    "matplotlib.backends.backend_pdf": figures.adapt_pdf,
    "PIL.Image": figures.adapt_pillow,
    "plotly.io._renderers": figures.adapt_plotly,
}


class _AdaptingFinder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _ADAPTERS else None
        if spec and spec.loader and "packages/" in (spec.origin or ""):  # Not a workspace file of that name.
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _ADAPTERS[name](module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def adapt_on_import() -> None:
    sys.meta_path.insert(0, _AdaptingFinder)


def preload(libraries: list[str]) -> None:
    for name in libraries:
        with contextlib.suppress(ImportError):  # The image need not have it.
            importlib.import_module(name)
    # First uses import more, and fill caches.
    if pandas := sys.modules.get("pandas"):
        table = pandas.read_csv(io.StringIO("key,value\na,1\nb,2.5\n"))
        for shown in (table.groupby("key").sum(), table.describe(), table.merge(table)):
            repr(shown), shown.to_csv(), shown._repr_html_()
    if "matplotlib.pyplot" in sys.modules:
        figures.warm_up()
    _generators[:] = [item for item in gc.get_objects() if type(item) is random.Random]


def make_fresh(cpus: int) -> None:
    """Undo what forks of one template would have in common, and fit thread pools to the CPU limit."""
    for generator in _generators:
        generator.seed()
    tempfile._name_sequence = tempfile.tempdir = None  # type: ignore[attr-defined]
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
    if cpus != os.cpu_count():
        os.cpu_count = os.process_cpu_count = lambda: cpus  # type: ignore[attr-defined]
    if str(cpus) != _LOADED_CPUS and "numpy" in sys.modules:
        importlib.import_module("threadpoolctl").threadpool_limits(cpus)
        if pyarrow := sys.modules.get("pyarrow"):
            pyarrow.set_cpu_count(cpus)
