"""What saving and resuming tell their caller, and the model."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelexec.common.languages import LANGUAGES
from kernelexec.common.text import listed
from kernelexec.result import Lost

_REASONS_SHOWN, _NAMES_SHOWN = 20, 20


@dataclass(frozen=True)
class Snapshot:
    """A saved session. `Interpreter.resume` takes this, or its path.

    Attributes:
        path: The file.
        size: Its size in bytes.
        lost: What the session has and the file has not.
    """

    path: Path
    size: int
    lost: list[Lost]

    def __fspath__(self) -> str:
        return os.fspath(self.path)


_RESTORED = "The session was restored from a snapshot. These did not come along:"


def notice_of(lost: Sequence[Lost], *, is_restored: bool = True) -> str:
    """For the first result after a restore, or after a cell whose own result nobody got."""
    names: defaultdict[tuple[str | None, str], list[str]] = defaultdict(list)
    for item in lost:
        names[item.language, item.reason].append(item.name)
    lines = [_RESTORED if is_restored else "These have been lost since the last result:"]
    for (language, reason), group in list(names.items())[:_REASONS_SHOWN]:
        where = f" in {LANGUAGES[language].title}" if language in LANGUAGES else ""
        lines.append(f"- {listed(group, _NAMES_SHOWN)}{where}: {reason}")
    others = [name for group in list(names.values())[_REASONS_SHOWN:] for name in group]
    if others:
        lines.append(f"- {listed(others, _REASONS_SHOWN * _NAMES_SHOWN)}: for other reasons")
    return "\n".join(lines)
