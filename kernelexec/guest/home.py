"""What a new home folder holds."""

import os
import sys

FONT_LISTS = "/usr/share/kernelexec/matplotlib"


def create(home: str) -> None:
    # Python leaves the user site off sys.path unless it is there at the start.
    os.makedirs(f"{home}/.local/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages")
    # Matplotlib insists on a writable cache, and spends seconds on filling an empty one.
    os.makedirs(f"{home}/.cache/matplotlib")
    for name in os.listdir(FONT_LISTS):
        os.symlink(f"{FONT_LISTS}/{name}", f"{home}/.cache/matplotlib/{name}")
