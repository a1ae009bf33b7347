"""The log of a command, on standard error."""

from __future__ import annotations

import argparse
import atexit
import logging
import os
import queue
import threading

_LEVELS = ("debug", "info", "warning", "error")
_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_MOST_WAITING_LINES = 10_000
_EXIT_SECONDS = 1
_STDERR = 2


class _NonBlockingHandler(logging.Handler):
    """A reader that stalls loses lines. It must never hold up the loop that keeps the deadlines."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_lines, name="kernelexec-log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(f"{self.format(record)}\n")

    def _write_lines(self) -> None:
        for line in iter(self._lines.get, ""):
            try:
                os.write(_STDERR, line.encode(errors="backslashreplace"))
            except OSError:  # The reader has gone, and there is nowhere else to say so.
                return

    def _finish(self) -> None:
        self._lines.put("")
        self._writer.join(_EXIT_SECONDS)


def add_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=_LEVELS,
        default=default,
        help="the least important records to write to standard error",
    )


def start(level: str) -> None:
    handler = _NonBlockingHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    logger = logging.getLogger("kernelexec")
    logger.setLevel(level.upper())
    logger.addHandler(handler)
    logger.propagate = False
