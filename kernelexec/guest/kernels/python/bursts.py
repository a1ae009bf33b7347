"""Prints at nearly the speed of a script, for as long as a cell prints a great many lines.

Each line is usually written at once, so that a crash loses none. That costs several times as much as the print.
During a burst, the lines gather in a buffer that the host can read too.
"""

import _thread
import contextlib
import os
import signal
import sys
import time
from typing import Any

from .. import usage
from ..streams import Streams, signals_held
from .shared_buffer import SharedBuffer

_LINES, _SECONDS = 500, 0.02  # So many lines in so short a time begin a burst. It is flushed that often too.
_MOST_BLOCKS_OF_A_FLUSHER = 1000  # Between two looks. A cell that flushes each line only loses by a burst.
_ALL_SIGNALS = signal.valid_signals()
_STREAM_ERRORS = (OSError, RuntimeError, ValueError)  # The cell has closed it, or is in the middle of a write.


class Bursts:
    def __init__(self, streams: Streams, unsent_file: int) -> None:
        self._streams = streams
        self._unsent_file = unsent_file
        self._shared: SharedBuffer | None = None
        self._stdout: Any = None
        self._writer: Any = None
        self._lines_left = 0
        self._counting_since = 0.0
        self._burst: object | None = None  # Its identity, while there is one.
        self._ending = _thread.RLock()

    def watch(self) -> None:
        """From the start of a cell."""
        self._stdout = sys.stdout
        self._writer = self._stdout.buffer
        self._count_lines()

    def _count_lines(self) -> None:
        self._lines_left, self._counting_since = _LINES, time.monotonic()
        self._writer.flush = self._flush_line

    def stop(self) -> None:
        """Until the next cell."""
        if self._burst:
            self._end()
        if self._writer is not None:
            vars(self._writer).pop("flush", None)

    def _flush_line(self) -> None:
        type(self._writer).flush(self._writer)
        self._lines_left -= 1
        if self._lines_left > 0:
            return
        is_fast = time.monotonic() - self._counting_since < _SECONDS
        self._count_lines()
        if is_fast and _thread._count() == 0:
            # What a cell's handler raises must not be taken for one of these errors.
            with signals_held(_ALL_SIGNALS), contextlib.suppress(*_STREAM_ERRORS):
                self._begin()

    def _begin(self) -> None:
        """Not beside another thread or process, whose lines could be cut into, or overtake the gathered ones."""
        is_alone = set(usage.all_pids()) == {1, os.getpid()}
        if not is_alone:
            return
        self.stop()
        if self._streams.stdout_leads_elsewhere() or self._stdout.write_through or not self._stdout.line_buffering:
            return
        self._shared = self._shared or SharedBuffer(self._streams, self._unsent_file)
        self._shared.lend_to(self._writer)
        with self._ending:
            burst = self._burst = object()
            _thread.start_new_thread(self._flush_until_quiet, (burst, self._shared))  # Unseen by `threading`.
            self._stdout.reconfigure(line_buffering=False, write_through=True)
            self._stdout.reconfigure = self._reconfigure

    def _reconfigure(self, **options: Any) -> None:
        self.stop()
        self._stdout.reconfigure(**options)

    def _flush_until_quiet(self, burst: object, shared: SharedBuffer) -> None:
        """So that a reader of the output still gets each line soon."""
        while True:
            blocks_before = shared.blocks_sent
            time.sleep(_SECONDS)
            with self._ending:
                if self._burst is not burst:
                    return
                with contextlib.suppress(*_STREAM_ERRORS):
                    self._writer.flush()
                blocks = shared.blocks_sent - blocks_before
                if blocks == 0 or blocks > _MOST_BLOCKS_OF_A_FLUSHER:
                    self._end()
                if blocks == 0:
                    self._count_lines()

    def _end(self) -> None:
        assert self._shared
        with signals_held(_ALL_SIGNALS), self._ending:
            vars(self._stdout).pop("reconfigure", None)
            with contextlib.suppress(*_STREAM_ERRORS):
                self._stdout.reconfigure(line_buffering=True, write_through=False)
            self._shared.is_wanted = False
            with contextlib.suppress(*_STREAM_ERRORS):
                self._writer.flush()
            self._burst = None
