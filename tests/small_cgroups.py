"""A cgroup with little memory, for a host or a server to run in."""

import contextlib
import os
import secrets
import subprocess

import pytest
from support import eventually

from kernelexec.common import own_cgroup


@contextlib.contextmanager
def cgroup_of(size):
    place = own_cgroup.places_of("self").get("memory")
    if own_cgroup.is_v2() or not place or not os.access(place, os.W_OK):
        pytest.skip("needs a writable cgroup of v1; .ci/systemd tries v2")
    folder = place / f"test-{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(size))
        yield folder
    finally:
        eventually(
            lambda: subprocess.run(["find", folder, "-type", "d", "-delete"], capture_output=True).returncode == 0
        )


def within(cgroup):
    """The start of a command that runs there."""
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
