"""For a host such as Ubuntu 24.04, where only a program with an AppArmor profile may use a user namespace.

The profile names a copy of the system's bwrap that root owns. One for the image's own would name a
loader that runs any program, on a path that the user can write to.
"""

from __future__ import annotations

import os
from pathlib import Path

_FOLDER = Path("/usr/local/libexec/kernelexec")
CONTAINER_PROFILE = "kernelexec-container"


def program_for(user: int) -> Path:
    return _FOLDER / f"bwrap-{user}"


def installed_program() -> Path | None:
    program = program_for(os.geteuid())
    return program if os.access(program, os.X_OK) else None


def _profile_script(name: str, attachment: str = "") -> str:
    """AppArmor 3 has no rule for user namespaces, and no restriction either."""
    return f"""if [ -e /etc/apparmor.d/abi/4.0 ]; then abi='abi <abi/4.0>,' rule='userns,'; fi
echo "$abi profile {name} {attachment} flags=(unconfined) {{ $rule }}" > /etc/apparmor.d/{name}
apparmor_parser -r /etc/apparmor.d/{name}
"""


def install_script(user: int, group: int) -> str:
    """For `sh -e`, as root. Only `group` can run the copy."""
    return (
        "[ -x /usr/bin/bwrap ] || apt-get install -y bubblewrap\n"
        f"install -d -m 755 {_FOLDER}\n"
        f"install -o 0 -g {group} -m 750 /usr/bin/bwrap {program_for(user)}\n"
        + _profile_script("kernelexec", f"{_FOLDER}/bwrap-*")
    )


def container_script() -> str:
    """For the container's host."""
    return _profile_script(CONTAINER_PROFILE)
