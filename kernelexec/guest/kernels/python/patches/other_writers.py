"""What lets something else write to stdout, or changes where it leads. Each first ends a burst of prints.

An audit hook would see them all, but can never be removed, and makes `copy.deepcopy` three times as slow.
"""

import functools
import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any

_OF_OS = ("dup2", "execv", "execve", "posix_spawn", "posix_spawnp", "system")


def patch(end_burst: Callable[[], None]) -> None:
    def precede(owner: Any, name: str, module: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def preceded(*positional: Any, **named: Any) -> Any:
            end_burst()
            return original(*positional, **named)

        preceded.__module__ = module  # Where pickle must find it.
        setattr(owner, name, preceded)

    for name in _OF_OS:
        precede(os, name, "os")
    os.supports_fd.add(os.execve)
    precede(subprocess, "_fork_exec", "subprocess")
    precede(threading.Thread, "start", "threading")
    os.register_at_fork(before=end_burst)
