"""Keeps the values of `env=` out of a snapshot's parts, and puts them back for whoever has the same ones.

A marker is as long as what it stands for, so the parts stay valid whatever their format.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping

from kernelexec.export.redaction import SHORTEST_IN_CODE, spellings
from kernelexec.snapshots.manifest import Mask

_HASH_ROUNDS = 2000


class Replacer:
    """Replaces strings in a stream, also where one lies across two pieces. Each keeps its length."""

    def __init__(self, replacements: Mapping[bytes, bytes], write: Callable[[bytes], object]) -> None:
        self.found: set[bytes] = set()
        self._replacements = sorted(replacements.items(), key=lambda pair: -len(pair[0]))
        self._held_size = max(map(len, replacements), default=1) - 1
        self._held = b""
        self._write = write

    def write(self, data: bytes) -> None:
        self._held += data
        if len(self._held) > self._held_size:
            self._pass_on(len(self._held) - self._held_size)

    def flush(self) -> None:
        self._pass_on(len(self._held))

    def _pass_on(self, size: int) -> None:
        """Only what starts within `size` is replaced. Further on, a longer string may yet turn out to hold it."""
        data = self._held
        for old, new in self._replacements:
            end = size + len(old) - 1
            if data.find(old, 0, end) >= 0:
                self.found.add(old)
                data = data[:end].replace(old, new) + data[end:]
        self._held = data[size:]
        self._write(data[:size])


def _stored_spellings(value: str) -> set[bytes]:
    as_bash_declares_it = json.dumps(re.sub(r'(["$`\\])', r"\\\1", value), ensure_ascii=False)[1:-1]
    return {text.encode() for text in (*spellings(value), as_bash_declares_it)}


def _digest(spelling: bytes, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", spelling, salt.encode(), _HASH_ROUNDS).hex()


class Masker:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.salt = secrets.token_hex(16)
        self._names = {
            spelling: name
            for name, value in variables.items()
            if len(value) >= SHORTEST_IN_CODE
            for spelling in _stored_spellings(value)
        }
        self._markers = {spelling: _random_letters(len(spelling)) for spelling in self._names}
        self._replacers: list[Replacer] = []

    def in_front_of(self, write: Callable[[bytes], object]) -> Replacer:
        self._replacers.append(Replacer(self._markers, write))
        return self._replacers[-1]

    def masks(self) -> list[Mask]:
        """Those that have been used."""
        found = {spelling for replacer in self._replacers for spelling in replacer.found}
        return [
            Mask(
                name=self._names[spelling], marker=self._markers[spelling].decode(), digest=_digest(spelling, self.salt)
            )
            for spelling in found
        ]


def _random_letters(count: int) -> bytes:
    return bytes(ord(string.ascii_lowercase[number % 26]) for number in secrets.token_bytes(count))


def unmasking(masks: Iterable[Mask], salt: str, variables: Mapping[str, str]) -> dict[bytes, bytes]:
    """What each marker stands for, where `variables` has the value that was masked."""
    masks = list(masks)
    given = {mask.name for mask in masks} & variables.keys()
    by_digest = {_digest(spelling, salt): spelling for name in given for spelling in _stored_spellings(variables[name])}
    # One marker for each spelling, or a forged list could make every piece be searched thousands of times.
    markers = {by_digest[mask.digest]: mask.marker.encode() for mask in masks if mask.digest in by_digest}
    return {marker: spelling for spelling, marker in markers.items() if len(marker) == len(spelling)}
