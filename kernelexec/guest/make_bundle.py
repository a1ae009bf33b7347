"""Writes the files that bundle.py reads, once for each image and version of guest/."""

import contextlib
import importlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader

from .bundle import CODE_FILE, INDEX_FILE
from .kernels.base import load_kernel


def _import_as_a_start_does() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Every kernel is given it.
    for program in ("launcher", "template", "trial", "container_init", "kernels.unforked"):
        importlib.import_module(f"{__package__}.{program}")
    for language in ("python", "bash"):  # R's kernel needs few others, and to load it starts R.
        with contextlib.suppress(ImportError):  # The image need not have it.
            load_kernel(language)


def main() -> None:
    _import_as_a_start_does()
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    index = {}
    with open(CODE_FILE, "wb") as file:
        for spec in specs:
            if spec and type(spec.loader) is SourceFileLoader:
                code = marshal.dumps(spec.loader.get_code(spec.name))
                index[spec.name] = (spec.origin, file.tell(), len(code))
                file.write(code)
    with open(f"{INDEX_FILE}.draft", "wb") as file:
        marshal.dump(index, file)
    os.rename(file.name, INDEX_FILE)  # With no index, kernels start without the bundle.
