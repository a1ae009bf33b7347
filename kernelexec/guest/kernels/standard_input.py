"""A cell's standard input: a file that the host has written, as after `<` in a shell."""

import contextlib
import os
from collections.abc import Iterator

STDIN_FILE = "/run/stdin"


def _read_from(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    if descriptor == 0:  # The cell had closed it.
        os.set_inheritable(0, True)
    else:
        os.dup2(descriptor, 0)
        os.close(descriptor)


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    _read_from(STDIN_FILE)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # The cell may have left no descriptor free, or removed the file.
            _read_from(os.devnull)
            os.unlink(STDIN_FILE)
