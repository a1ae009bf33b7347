"""A kernel's stdout and stderr: real pipes, with marks that let the host put them back in order."""

import contextlib
import fcntl
import io
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ..constants import UNSENT_BYTES
from ..linux import libc

_NAMES = ("<stdout>", "<stderr>")
_FIRST_OWN_DESCRIPTOR = 230
_RESERVED_DESCRIPTORS = 8
_LONGEST_WHOLE_WRITE = 4000  # With two marks, it is within what a pipe never cuts.


def set_aside(descriptor: int) -> int:
    """A copy above the numbers that scripts use, which a redirection does not touch."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_OWN_DESCRIPTOR)


@contextlib.contextmanager
def signals_held(signals: Iterable[int]) -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class DescriptorReserve:
    """Held while a cell runs. One that leaks all the others then leaves these, for the kernel to run the next."""

    def __init__(self) -> None:
        self.is_needed = False
        self._held: list[tuple[int, os.stat_result]] = []

    def hold(self) -> None:
        if not self.is_needed or self._held:
            return
        with contextlib.suppress(OSError):
            for _ in range(_RESERVED_DESCRIPTORS):
                descriptor = set_aside(_FIRST_OWN_DESCRIPTOR)
                self._held.append((descriptor, os.fstat(descriptor)))

    def release(self) -> None:
        while self._held:
            descriptor, identity = self._held.pop()
            with contextlib.suppress(OSError):  # The cell may have closed it, and have another file under its number.
                if os.path.samestat(os.fstat(descriptor), identity):
                    os.close(descriptor)


class Streams:
    def __init__(self, token: str) -> None:
        self.lock = threading.RLock()
        self._prefix = b"\xff" + token.encode()
        self._pipes = (set_aside(1), set_aside(2))
        self._stderr_pipe = os.fstat(2)
        self._marks = 0
        self._replaced: list[Any] = []
        self._pid = os.getpid()
        self._open()

    @property
    def in_kernel(self) -> bool:
        """False in a process that the cell forked."""
        return os.getpid() == self._pid

    def _open(self) -> None:
        # Whole lines: a crash loses none of them, and threads and processes do not cut into each other's.
        stdout = io.FileIO(1, "w", closefd=False)
        stderr = _Stderr(2, "w", closefd=False)
        stdout.name, stderr.name = _NAMES
        stderr.streams = self
        files: list[Any] = [
            io.TextIOWrapper(io.BufferedWriter(stdout, UNSENT_BYTES), "utf-8", "surrogateescape", line_buffering=True),
            io.TextIOWrapper(stderr, "utf-8", "backslashreplace", write_through=True),
        ]
        self._files = files
        for name, file in zip(("stdout", "stderr"), files, strict=True):
            file.mode = "w"
            setattr(sys, name, file)
            setattr(sys, f"__{name}__", file)

    def repair(self) -> None:
        """Give the next cell working streams, if the last one closed or redirected them."""
        if getattr(sys.stdin, "closed", False):  # exit() does this.
            sys.stdin = open(os.devnull)  # noqa: SIM115
        are_ours = sys.stdout is self._files[0] and sys.stderr is self._files[1]
        if not are_ours or any(map(_is_spent, self._files)):
            # Freeing a wrapper of ours would close what a logger may still be writing to.
            with contextlib.suppress(ValueError, AttributeError):
                self._replaced += [file for file in (sys.stdout, sys.stderr) if file.name in _NAMES]
            self._open()
        for target, pipe in enumerate(self._pipes, 1):
            os.dup2(pipe, target)

    def flush(self) -> None:
        for file in (sys.stdout, sys.stderr, *self._files):
            with contextlib.suppress(Exception):  # The cell may have closed it, or put anything in its place.
                file.flush()
        libc.fflush(None)

    def mark(self, *, cell_begins: bool = False) -> int:
        """Write the next number to both pipes. The host shows what precedes it before what follows."""
        mark = self._next_mark(b"b" if cell_begins else b".")
        for pipe in self._pipes:
            os.write(pipe, mark)
        return self._marks

    def _next_mark(self, kind: bytes = b".") -> bytes:
        self._marks += 1
        return b"%b%012d%b" % (self._prefix, self._marks, kind)

    def stdout_leads_elsewhere(self) -> bool:
        """Not if it is closed."""
        return libc.fcntl(1, fcntl.F_GETFD) >= 0 and not os.path.sameopenfile(1, self._pipes[0])

    def write_block(self, start: int, data: memoryview) -> None:
        """`start` is its place among all that has come from the shared buffer."""
        marks = b"%b%012d>%b%012d<" % (self._prefix, start, self._prefix, len(data))
        os.write(self._pipes[0], marks)  # Apart from the data, as only a short write is never cut.
        write_all(self._pipes[0], data)

    def write_error(self, data: bytes) -> None:
        if not self.in_kernel:
            return write_all(2, data)
        with contextlib.suppress(ValueError, RuntimeError, OSError):  # It is closed, or in the middle of a write.
            self._files[0].flush()
        with self.lock:
            if len(data) <= _LONGEST_WHOLE_WRITE and os.path.samestat(os.fstat(2), self._stderr_pipe):
                before, after = self._next_mark(), self._next_mark()
                os.write(self._pipes[0], before + after)
                os.write(self._pipes[1], before + data + after)
                return
            self.mark()
            write_all(2, data)
            self.mark()


def _is_spent(file: Any) -> bool:
    try:
        return bool(file.closed)
    except ValueError:  # Its buffer was detached.
        return True


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


class _Stderr(io.FileIO):
    """Only stderr is marked, before and after each write, so that stdout runs at the speed of C."""

    streams: Streams

    def write(self, data: Any) -> int:
        data = memoryview(data).tobytes()
        self.streams.write_error(data)
        return len(data)
