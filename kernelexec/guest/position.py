"""Reads the file in which a kernel, when it is signalled, says which line is running."""

import os
import time

_LONGEST = 1 << 14
_LOOKS, _PAUSE_SECONDS = 22, 0.005


def read_position(descriptor: int) -> str:
    """Once the kernel has written something, and has stopped adding to it."""
    text = b""
    for _ in range(_LOOKS):
        time.sleep(_PAUSE_SECONDS)
        earlier = text
        text = os.pread(descriptor, _LONGEST, 0)
        if text and text == earlier:
            break
    return text.decode(errors="replace")
