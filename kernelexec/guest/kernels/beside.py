"""Lets a cell treat its own folder as the workspace, as scripts do with `Path(__file__).parent`.

The cell's file is kept out of the workspace. So for a cell that looks for its folder, the workspace's
entries are linked into that folder, and what is written there is moved to the workspace afterwards.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

CELLS = Path("/run/cells")
_WORK = Path("/work")
_LOOKS_FOR_FOLDER = re.compile(r"__file__|argv\[0\]|\$\{?0|BASH_SOURCE|commandArgs")
_OWN = re.compile(r"cell_\d+\.(py|R|sh)|__pycache__")


def is_wanted(code: str) -> bool:
    return _LOOKS_FOR_FOLDER.search(code) is not None


def link_workspace() -> None:
    for entry in _WORK.iterdir():
        with contextlib.suppress(OSError):
            (CELLS / entry.name).symlink_to(entry)


def move_to_workspace() -> None:
    for entry in CELLS.iterdir() if CELLS.is_dir() else ():
        if entry.is_symlink() and entry.readlink() == _WORK / entry.name:
            entry.unlink()
        elif not _OWN.fullmatch(entry.name):
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, _WORK / entry.name, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(entry)
            else:
                shutil.move(entry, _WORK / entry.name)
    # The working directory may have been one of the folders that moved.
    with contextlib.suppress(OSError):
        place = Path(os.readlink("/proc/self/cwd").removesuffix(" (deleted)"))
        if place.is_relative_to(CELLS):
            os.chdir(_WORK / place.relative_to(CELLS))
