"""Asks a kernel for one step of saving or restoring. guest/kernels/snapshots/steps.py is the other side."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from kernelexec.config import Settings
from kernelexec.errors import SnapshotError
from kernelexec.execution.kernel import Kernel
from kernelexec.result import Lost

Report = dict[str, Any]
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 3, 20
_STEP_SECONDS = 300
_MOST_NAMES, _LONGEST_TEXT = 10_000, 500


async def take_step(
    kernel: Kernel, settings: Settings, step: dict[str, Any], setup: dict[str, Any] | None = None
) -> Report | None:
    """Return None if the kernel has ended instead."""
    # How long one variable may take to save or load without getting anywhere.
    patience = min(max(settings.budget(session=True), _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)
    reply = kernel.request("snapshot_request", step | {"patience": patience}, setup)
    await asyncio.wait([reply], timeout=_STEP_SECONDS)
    if not reply.done():
        raise SnapshotError(
            f"The session's kernel gave no answer for {_STEP_SECONDS} seconds. A thread may hold it up."
        )
    return reply.result()


def texts_in(entries: Sequence[Any]) -> list[str]:
    """A report is a cell's word, so its lists are bounded."""
    return [str(entry)[:_LONGEST_TEXT] for entry in entries[:_MOST_NAMES]]


def lost_in(report: Report, language: str | None) -> list[Lost]:
    names = texts_in(list(report["lost"]))
    reasons = texts_in(list(report["lost"].values()))
    lost = [Lost(language, name, reason) for name, reason in zip(names, reasons, strict=True)]
    unnamed = len(report["lost"]) - len(lost)
    return [*lost, Lost(language, f"{unnamed:,} more", "there are too many to name")] if unnamed else lost
