"""The variables that Bash obeys as it starts. They would upset the kernel's own set-up, so they come after it."""

import os
import shlex

NAMES = ("BASH_ENV", "POSIXLY_CORRECT", "SHELLOPTS")


def other_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in NAMES}


def commands(*, reads_file: bool) -> str:
    """Each ends in a semicolon. `reads_file` is False for a restored shell, which has read it before."""
    lines = []
    for name in ("POSIXLY_CORRECT", "BASH_ENV"):
        if name in os.environ:
            lines.append(f"builtin export {name}={shlex.quote(os.environ[name])}")
    if "SHELLOPTS" in os.environ:  # The variable itself is read-only.
        lines += [f"builtin set -o {shlex.quote(option)}" for option in os.environ["SHELLOPTS"].split(":") if option]
        lines.append("builtin export SHELLOPTS")
    if "BASH_ENV" in os.environ and reads_file:
        lines.append('if [[ -e $BASH_ENV && ! -o posix ]]; then builtin source "$BASH_ENV"; fi')
    return "".join(f"{line}; " for line in lines)
