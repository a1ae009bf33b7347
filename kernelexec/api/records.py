"""Adds to each result what its notebook will need."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from kernelexec.backends.protocol import Backend
from kernelexec.common.sizes import MIB
from kernelexec.common.telemetry import ignoring
from kernelexec.errors import KernelExecError
from kernelexec.execution.source import Source, without_stdin
from kernelexec.result import Result

_log = logging.getLogger(__name__)
_LARGEST_RECORDED_STDIN = MIB
# By the image's id, which is a digest. A record is too large to come with every result from another machine.
_image_records: dict[str, dict[str, Any] | None] = {}


def known_image_record(image_id: str) -> dict[str, Any] | None:
    return _image_records.get(image_id)


async def complete_result(result: Result, source: Source, backend: Backend) -> None:
    result.code = source.code
    if len(source.stdin) <= _LARGEST_RECORDED_STDIN:
        result.invocation = source.invocation
    else:  # One byte stands for it, as encoding it all would hold up the core loop for nothing.
        result.invocation = without_stdin(replace(source, stdin=source.stdin[:1]).invocation)
    result.image_record = await image_record_of(result.environment["image"], backend)


async def image_record_of(image_id: str, backend: Backend) -> dict[str, Any] | None:
    if not _image_records.get(image_id):
        with ignoring(KernelExecError, _log, "asking for an image's record"):  # Not worth the result.
            _image_records[image_id] = await backend.image_record(image_id)
    return _image_records.get(image_id)
