"""What a protocol knows of its sessions, kept beside them so that it outlasts the server: a small file for each."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from kernelexec.common.telemetry import error_name

_log = logging.getLogger(__name__)
_ID = re.compile(r"[0-9a-f-]{1,64}")


class Record(BaseModel):
    version: int = 1
    id: str


_Record = TypeVar("_Record", bound=Record)


class Records(Generic[_Record]):
    """With no `folder`, it keeps nothing. The files are too small to be worth a thread."""

    def __init__(self, kind: type[_Record], folder: Path | None) -> None:
        self._kind = kind
        self._folder = folder

    def save(self, record: _Record) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._folder / f"{record.id}.draft"
            draft.write_bytes(record.model_dump_json().encode())
            draft.replace(self._folder / f"{record.id}.json")
        except OSError as error:
            _log.warning("A record could not be written to state_dir (%s), and ends with the server", error_name(error))

    def load(self, record_id: str) -> _Record | None:
        if self._folder is None or not _ID.fullmatch(record_id):
            return None
        try:
            return self._kind.model_validate_json((self._folder / f"{record_id}.json").read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError) as error:
            _log.warning("A record in state_dir could not be read (%s)", error_name(error))
            return None

    def __iter__(self) -> Iterator[_Record]:
        paths = self._folder.glob("*.json") if self._folder else ()
        return filter(None, (self.load(path.stem) for path in paths))

    def remove(self, record_id: str) -> None:
        if self._folder:
            (self._folder / f"{record_id}.json").unlink(missing_ok=True)
