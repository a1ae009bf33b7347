"""NumPy, whose BLAS reads its number of threads as it loads."""

import importlib
import os
from typing import Any

_thread_control: list[Any] = []


def load_thread_control(_numpy: Any) -> None:
    _thread_control.append(importlib.import_module("threadpoolctl"))


def read_thread_count(_numpy: Any) -> None:
    """Honour a count that the cell has set before its import."""
    wanted = os.environ.get("OPENBLAS_NUM_THREADS", "")
    if wanted.isdigit() and 0 < int(wanted) < (os.cpu_count() or 1):
        _thread_control[0].threadpool_limits(int(wanted), user_api="blas")
