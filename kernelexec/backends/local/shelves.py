"""The host folder that a sandbox sees as /opt/packages. The host can add to it while the sandbox runs.

It holds package sets, and a link named `python` or `r` to the set in force for each. While a
snapshot is restored, it has that too.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.errors import PackageError
from kernelexec.images.packages import PackageSet
from kernelexec.images.program import PACKAGES
from kernelexec.images.staging import link_tree, make_folder, open_to_all
from kernelexec.sandbox.janitor import Janitor

_log = logging.getLogger(__name__)
Sets = Mapping[str, PackageSet]  # By language.


class Shelf:
    """Its methods block."""

    def __init__(self, folder: Path | None, sets: Sets) -> None:
        """Without a `folder`, as when the cache is read-only, nothing can be added."""
        self.sets = dict(sets)
        self.is_untouched = not sets
        self._folder = folder
        if folder is None:
            self.mounts = {f"{PACKAGES}/{language}": chosen.folder for language, chosen in sets.items()}
            return
        make_folder(folder)
        self.mounts = {PACKAGES: folder}
        for language, chosen in sets.items():
            (folder / chosen.folder.name).mkdir()
            (folder / language).symlink_to(chosen.folder.name)
            self.mounts[f"{PACKAGES}/{chosen.folder.name}"] = chosen.folder

    def pins(self, language: str) -> list[str]:
        return list(self.sets[language].pins) if language in self.sets else []

    def stock(self, chosen: PackageSet) -> str:
        """Put a set within the sandbox's reach, and return its path there. It is not yet in force."""
        if self._folder is None:
            raise PackageError("Packages cannot be added to a session, as cache_dir is not writable.")
        self.is_untouched = False
        copy = self._folder / chosen.folder.name
        if not copy.exists():
            draft = self._folder / f".{secrets.token_hex(4)}"
            try:
                link_tree(chosen.folder, draft)
                open_to_all(draft)
                draft.rename(copy)
            except OSError as error:
                raise PackageError(f"Cannot store packages in {self._folder}: {error!s:.300}.") from None
        return f"{PACKAGES}/{copy.name}"

    @contextlib.contextmanager
    def showing(self, file: Path) -> Iterator[str | None]:
        """Yield the path by which the sandbox can read `file`, or None if the shelf cannot be added to."""
        if self._folder is None:
            yield None
            return
        self.is_untouched = False
        link = _unlisted_folder(self._folder) / file.name
        os.link(file, link)
        try:
            yield f"{PACKAGES}/{link.relative_to(self._folder)}"
        finally:
            shutil.rmtree(link.parent, ignore_errors=True)  # A kernel that has mapped the file keeps it.

    def put_in_force(self, language: str, chosen: PackageSet) -> None:
        assert self._folder
        draft = self._folder / ".link"
        draft.symlink_to(chosen.folder.name)
        os.replace(draft, self._folder / language)
        self.sets[language] = chosen

    def remove(self) -> None:
        if self._folder:
            with ignoring(OSError, _log, "removing a sandbox's packages"):
                shutil.rmtree(self._folder)


class Shelves:
    """Those of one runtime. They lie beside the sets, as hard links cannot cross file systems."""

    def __init__(self, sets_folder: Path) -> None:
        self._numbers = itertools.count()
        self._untouched: list[Shelf] = []
        self._folder = sets_folder / f"shelves-{secrets.token_hex(8)}"
        self._janitor = Janitor([], ["rm", "-rf", "--", str(self._folder)])
        with ignoring(OSError, _log, "making a folder for sessions' packages"):
            make_folder(self._folder)
        self._is_writable = self._folder.exists()

    @property
    def exist(self) -> bool:
        return not self._is_writable or os.path.exists(self._folder)

    def new(self, sets: Sets) -> Shelf:
        if self._untouched and not sets:
            return self._untouched.pop()
        return Shelf(self._folder / str(next(self._numbers)) if self._is_writable else None, sets)

    async def take_back(self, shelf: Shelf) -> None:
        """Once its sandbox has gone. No sandbox can write to one, and removing a folder waits for the disk."""
        if shelf.is_untouched:
            self._untouched.append(shelf)
        else:
            await in_thread(shelf.remove)

    def new_file(self) -> Path:
        """An empty file that any of the shelves can show. The caller removes it."""
        if not self._is_writable:
            descriptor, name = tempfile.mkstemp()
            os.close(descriptor)
            return Path(name)
        path = _unlisted_folder(self._folder) / secrets.token_hex(16)
        path.touch()
        path.chmod(0o644)
        return path

    def close(self) -> None:
        self._janitor.sweep()


def _unlisted_folder(parent: Path) -> Path:
    """A sandbox may run as another user, so its files are kept from the host's other users by their names alone."""
    folder = parent / ".snapshots"
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o711)
    return folder
