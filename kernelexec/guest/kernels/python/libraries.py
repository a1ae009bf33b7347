"""Libraries in the Python kernel: patched as they are imported, preloaded, and made fresh in each fork."""

import contextlib
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ... import heap
from ...site.import_hooks import PatchingFinder
from .patches import PATCHES, REFRESHES, WARM_UPS, standard_library
from .preloaded import Preloaded

_MEGABYTES_OF_OBJECTS = 38  # A little less than the data libraries come to.


def _warm_up(name: str) -> None:
    with contextlib.suppress(ImportError):  # The image need not have it.
        module = importlib.import_module(name)
        if name in WARM_UPS:
            WARM_UPS[name](module)


class Libraries:
    def __init__(self, on_unfit_patch: Callable[[str, Exception], None]) -> None:
        self._on_unfit_patch = on_unfit_patch
        self._further_patches: list[object] = []
        sys.meta_path.insert(0, PatchingFinder(PATCHES, on_unfit_patch))
        self.preloaded = Preloaded(REFRESHES)
        self._names: list[str] = []
        self._generators: list[random.Random] = []
        self._template_cpus = os.environ["OPENBLAS_NUM_THREADS"]

    def preload(self, names: list[str]) -> None:
        if names:
            heap.reserve(_MEGABYTES_OF_OBJECTS)
        # One at a time, so that each is seen to import what it shares with the others.
        for name in names:
            with self.preloaded.hiding():
                _warm_up(name)
        self._names = names
        self.preloaded.index(names)
        self._generators = [item for item in gc.get_objects() if type(item) is random.Random]

    def practise(self) -> None:
        for name in self._names:
            _warm_up(name)

    def patch_further(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        """For a kernel that has turned out to need them: at once if the module is loaded, or else on its import."""
        if patches in self._further_patches:
            return
        self._further_patches.append(patches)
        for_later = {name: patch for name, patch in patches.items() if not self.preloaded.get(name)}
        sys.meta_path.insert(0, PatchingFinder(for_later, self._on_unfit_patch))
        for name in patches.keys() - for_later.keys():
            patches[name](self.preloaded.get(name))

    def make_fresh(self, cpus: int) -> None:
        """Undo what forks of one template would have in common, and fit thread pools to the CPU limit."""
        loaded = self.preloaded.get
        for generator in self._generators:
            generator.seed()
        standard_library.forget_temporary_names()
        if loaded("numpy.random"):
            loaded("numpy.random").seed()
        if loaded("multiprocessing.process"):
            loaded("multiprocessing.process").current_process().authkey = os.urandom(32)
        standard_library.set_cpu_count(cpus)
        if str(cpus) != self._template_cpus and loaded("threadpoolctl"):
            loaded("threadpoolctl").threadpool_limits(cpus)
        if str(cpus) != self._template_cpus and loaded("pyarrow.lib"):
            loaded("pyarrow.lib").set_cpu_count(cpus)
