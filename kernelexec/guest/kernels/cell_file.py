"""The running cell's file. It lies in the workspace, so that a script's own folder is the workspace."""

import contextlib
from pathlib import Path

from ..constants import WORKSPACE

# Names the latest cell's file, whichever of the sandbox's kernels wrote it.
_LATEST = Path("/run/latest-cell")
_OVERFLOW = Path("/run/cells")


def store(name: str, code: str) -> Path:
    """Write a cell's file in place of the last one's, which its background jobs may have needed until now."""
    with contextlib.suppress(OSError):  # This is the first cell, or the last one removed its own file.
        latest = _LATEST.readlink()
        _LATEST.unlink()
        latest.unlink()
    try:
        path = _write(Path(WORKSPACE, name), code)
    except OSError:
        path = _store_outside(name, code)
    with contextlib.suppress(OSError):
        _LATEST.symlink_to(path)
    return path


def latest() -> str:
    """The path of the latest cell's file, or nothing."""
    return str(_LATEST.readlink()) if _LATEST.is_symlink() else ""


def _store_outside(name: str, code: str) -> Path:
    """A full or read-only workspace must not stop the cell that would clear it."""
    _OVERFLOW.mkdir(exist_ok=True)
    _OVERFLOW.chmod(0o755)
    for older in _OVERFLOW.iterdir():
        older.unlink()
    path = _write(_OVERFLOW / name, code)
    _OVERFLOW.chmod(0o555)  # A file written beside the cell would be lost, so that must fail.
    return path


def _write(path: Path, code: str) -> Path:
    path.unlink(missing_ok=True)
    try:
        path.write_bytes(code.encode())
    except OSError:
        path.unlink(missing_ok=True)
        raise
    return path
