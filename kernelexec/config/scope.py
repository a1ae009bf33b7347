"""Where a setting applies, and who may set it. Each field of `Settings` carries one `Scope`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Layer(Enum):
    """What has to be made anew for another value."""

    INTERPRETER = auto()  # So a call or session cannot change it.
    RUNTIME = auto()  # The templates, and all below them.
    SANDBOX = auto()  # The spares.
    SESSION = auto()  # Nothing, but it holds for the whole of a call or session.
    CELL = auto()  # Nothing, and each cell of a session may change it.


class Request(Enum):
    """What a request to the server may do with the operator's value."""

    NOTHING = auto()
    LOWER = auto()
    CHOOSE = auto()
    BY_POLICY = auto()  # server/policy.py has a rule for it.


@dataclass(frozen=True)
class Scope:
    layer: Layer
    request: Request = Request.NOTHING
    is_private: bool = False  # The server's clients are not told its value.
    repeated_flag: tuple[str, str] | None = None  # For a list or table: the flag for one entry, and its form.
    is_path: bool = False  # In a settings file, it is relative to that file.
