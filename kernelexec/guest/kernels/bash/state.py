"""The shell's state in a snapshot: a name and a piece of code for each item, from describe.sh."""

import errno
import os
import shlex

from ..snapshots.parts import Part
from . import startup

Item = tuple[str, str]
_OWN_PREFIX = "__kernel_"
_OWN_FUNCTIONS = ("trap", "display", "displayHTML", "displayJS")


def items_in(description: bytes) -> list[Item]:
    fields = os.fsdecode(description).split("\0")
    if fields[-4:] != ["end", "", "", ""]:
        raise OSError(errno.ENOSPC, "the shell's variables are too large to be written out")
    records = list(zip(fields[:-4:3], fields[1::3], fields[2::3], strict=False))
    exported = {name: text for kind, name, text in records if kind == "exported"}
    # What the shell was started with comes from whoever resumes the session.
    unchanged = {name for name, value in os.environ.items() if exported.get(name) == value}
    missing = [name for name in startup.other_variables() if name not in exported]
    unset = [name for name in missing if name.isidentifier() and name.isascii()]
    items = [(name, f"builtin unset -v {name}") for name in unset]
    for kind, name, text in records:
        is_kernels = name.startswith(_OWN_PREFIX) or (name in _OWN_FUNCTIONS and _OWN_PREFIX in text)
        if kind != "exported" and not is_kernels and not (kind == "variable" and name in unchanged):
            items.append((name, text))
    return items


def without_masked(part: Part, lost: dict[str, str]) -> list[Item]:
    items = []
    for name, code in part.index["items"]:
        masking = part.masking_in(code)
        if masking:
            lost[name] = masking
        else:
            items.append((name, code))
    return items


def script_for(items: list[Item]) -> bytes:
    """It prints the number of each item that fails. As one group, it is read before any alias is set."""
    lines = [f"builtin eval {shlex.quote(code)} || builtin echo {number}" for number, (_, code) in enumerate(items)]
    return os.fsencode("\n".join(["{", *lines, "}", ""]))
