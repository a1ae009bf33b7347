"""Lets a restore go on past an item whose loading ends the kernel, or never ends.

Each step is noted before it is taken. If the kernel dies, the host starts another, which finds the
note and passes over that step.
"""

import os
import signal
from pathlib import Path

FATAL = "loading it crashed, got stuck or ran out of memory"
_CURRENT, _EARLIER = Path("/run/restoring"), Path("/run/restoring-failed")
_NOTE_BYTES = 32
_SLOWEST_BYTES_A_SECOND = 2 * 2**20


class Journal:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._current = os.open(_CURRENT, os.O_RDWR | os.O_CREAT)
        with _EARLIER.open("ab+") as earlier:
            earlier.write(os.pread(self._current, _NOTE_BYTES, 0))
            earlier.seek(0)
            self._fatal = set(earlier.read().decode().split())

    def begin(self, step: str, size: int = 0) -> bool:
        """False if this step has ended a kernel before. `size` is how many bytes it has to load."""
        if step in self._fatal:
            return False
        os.pwrite(self._current, step.encode().ljust(_NOTE_BYTES), 0)
        # With no handler, the alarm ends the kernel wherever it is stuck.
        signal.setitimer(signal.ITIMER_REAL, self._patience + size / _SLOWEST_BYTES_A_SECOND)
        return True

    def rest(self) -> None:
        """No step is under way."""
        signal.setitimer(signal.ITIMER_REAL, 0)

    def close(self) -> None:
        self.rest()
        os.close(self._current)
        _CURRENT.unlink()
        _EARLIER.unlink()
