"""What a cell can change in its kernel's process, in any language: the folder, the umask and the variables."""

import ctypes
import itertools
import os
import time
from typing import Any

from ...linux import libc
from .parts import Part

_ENVIRON = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")


def variables() -> dict[bytes, bytes]:
    """The process's own, as `os.environ` knows nothing of what R or a C library sets."""
    entries = itertools.takewhile(bool, map(_ENVIRON.__getitem__, itertools.count()))
    return dict(entry.partition(b"=")[::2] for entry in entries)


def describe(variables_at_start: dict[bytes, bytes]) -> dict[str, Any]:
    """Only the variables that cells have changed. The rest come from whoever resumes the session."""
    now = variables()
    changed = {name: now.get(name) for name in now.keys() | variables_at_start.keys()}
    changed = {name: value for name, value in changed.items() if value != variables_at_start.get(name)}
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = ""
    umask = os.umask(0)
    os.umask(umask)
    texts = {os.fsdecode(name): None if value is None else os.fsdecode(value) for name, value in changed.items()}
    return {"folder": folder, "umask": umask, "variables": texts}


def restore(part: Part, lost: dict[str, str]) -> None:
    state = part.index["process"]
    os.umask(state["umask"])
    for name, value in state["variables"].items():
        masking = part.masking_in(value or "")
        if masking:
            lost[f"${name}"] = masking
        elif value is None:
            os.environ.pop(name, None)
            os.unsetenv(name)
        else:
            os.environ[name] = value
    time.tzset()
    try:
        os.chdir(state["folder"])
    except OSError:
        lost["the working directory"] = "it is no longer there"
