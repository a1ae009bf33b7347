"""Run by a .pth file as any Python of the image starts."""

import sys

from . import fonts, pip
from .import_hooks import PatchingFinder


def install() -> None:
    # Each library works without its patch. matplotlib's own warnings then say which glyphs are missing.
    sys.meta_path.insert(0, PatchingFinder(fonts.PATCHES | pip.PATCHES, on_failure=lambda name, error: None))
