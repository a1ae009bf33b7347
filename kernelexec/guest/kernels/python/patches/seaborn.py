"""seaborn, whose import adds colour maps to matplotlib. A cell that does not import it must not have them."""

import sys
from typing import Any

_withdrawn: dict[str, Any] = {}


def withdraw_colormaps(seaborn: Any) -> None:
    matplotlib = sys.modules["matplotlib"]
    for name, value in vars(seaborn.cm).items():
        if isinstance(value, matplotlib.colors.Colormap) and name in matplotlib.colormaps:
            _withdrawn[name] = value
            matplotlib.colormaps.unregister(name)


def register_colormaps(_module: Any) -> None:
    registry = sys.modules["matplotlib"].colormaps
    for name, colormap in _withdrawn.items():
        if name not in registry:
            registry.register(colormap, name=name)
