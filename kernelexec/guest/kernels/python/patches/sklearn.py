"""scikit-learn, which reads its configuration from variables as it is imported."""

import os
from typing import Any

_OPTIONS = {"assume_finite": bool, "working_memory": int, "pairwise_dist_chunk_size": int}


def read_variables(sklearn: Any) -> None:
    """Honour those that the cell has set before its import."""
    for name, kind in _OPTIONS.items():
        value = os.environ.get(f"SKLEARN_{name.upper()}")
        if value:
            sklearn.set_config(**{name: kind(value)})
