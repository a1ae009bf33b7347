"""Remembers what calls have made of an interpreter's settings, as most ask for the same changes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from kernelexec.config.settings import SCOPES, Settings

_KEPT = 64
_LONGEST_TEXT = 200
# A path may lead elsewhere the next time, and a secret is not to outlast its call.
_NAMES = frozenset(name for name, scope in SCOPES.items() if not (scope.is_path or scope.is_private))


class Variants:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._remembered = functools.lru_cache(_KEPT, typed=True)(lambda **changes: settings.replace(changes))

    def with_changes(self, changes: Mapping[str, Any]) -> Settings:
        """As `Settings.replace`, from any thread."""
        if not changes:
            return self._settings
        if changes.keys() <= _NAMES and all(map(_is_plain, changes.values())):
            return self._remembered(**changes)
        return self._settings.replace(changes)


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _KEPT and all(type(entry) is str and _is_plain(entry) for entry in value)
    return isinstance(value, int | float) or (type(value) is str and len(value) <= _LONGEST_TEXT)
