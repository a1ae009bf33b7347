"""A snapshot's parts in a file that sandboxes can be shown. Branches map the same one, and so share its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kernelexec.backends.local.shelves import Shelves
from kernelexec.snapshots.file import failing_as, pieces_of
from kernelexec.snapshots.manifest import Manifest
from kernelexec.snapshots.masks import Replacer, unmasking

_COPYING = "copy the snapshot into cache_dir"


@dataclass(frozen=True)
class Staged:
    path: Path
    manifest: Manifest  # Its masks are those that the file still has.


@contextlib.contextmanager
def staging_file(shelves: Shelves) -> Iterator[Path]:
    with failing_as(_COPYING):
        path = shelves.new_file()
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def stage(snapshot: BinaryIO, manifest: Manifest, variables: Mapping[str, str], path: Path) -> Staged:
    """It is a copy, so that nothing done to the user's file can change a running session. This blocks."""
    values = unmasking(manifest.masks, manifest.salt, variables)
    with failing_as(_COPYING), path.open("r+b") as copy:
        unmasked = Replacer(values, copy.write)
        for piece in pieces_of(snapshot, 0, manifest.end_of_parts):
            unmasked.write(piece)
        unmasked.flush()
    masks_left = [mask for mask in manifest.masks if mask.marker.encode() not in values]
    return Staged(path, manifest.model_copy(update={"masks": masks_left}))
