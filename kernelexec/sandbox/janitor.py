"""Removes what the host leaves outside its sandboxes, even after the host is killed."""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from kernelexec.sandbox.descriptors import socket_pair

# It waits for the host to hang up. A cgroup cannot go until its processes have, so it keeps trying for a while.
_SCRIPT = """
read -r _
[ -z "$FIRST" ] || eval "$FIRST"
for folder; do
    tries=0
    while [ -d "$folder" ] && [ $((tries += 1)) -lt 200 ]; do
        find "$folder" -depth '(' -type d -o -type s -o -name failure -o -name passwd -o -name group ')' \\
            -delete || sleep 0.05
    done
done
"""


class Janitor:
    """Start one before making `folders`, which may come to hold only what `_SCRIPT` names. It runs `command` first."""

    def __init__(self, folders: Sequence[Path], command: Sequence[str] = ()) -> None:
        self._lifeline, theirs = socket_pair(socket.SOCK_STREAM)
        with theirs:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "kernelexec-janitor", *folders],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "FIRST": shlex.join(command)},
                cwd="/",
                start_new_session=True,
            )

    def sweep(self) -> None:
        self._lifeline.close()
        self._process.wait()
