"""What a new home folder holds."""

import os
import sys

FONT_LISTS = "/usr/share/kernelexec/matplotlib"
_PYTHON = f".local/lib/python{sys.version_info[0]}.{sys.version_info[1]}"
# Python leaves the user site off sys.path unless it is there at the start.
_USER_SITE = (".local", ".local/lib", _PYTHON, f"{_PYTHON}/site-packages")
# Matplotlib insists on a writable cache, and spends seconds on filling an empty one.
_FONT_CACHE = (".cache", ".cache/matplotlib")


def create(home: str) -> None:
    """`home` is there, and empty."""
    for folder in (*_USER_SITE, *_FONT_CACHE):
        os.mkdir(f"{home}/{folder}")
    for name in os.listdir(FONT_LISTS):
        os.symlink(f"{FONT_LISTS}/{name}", f"{home}/.cache/matplotlib/{name}")
