"""The kernels of one sandbox, each started on first use.

Each has a slot. That is its language's name, or for a further kernel of the language, `LANGUAGE:CONTEXT`.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from kernelexec.backends.local import templates
from kernelexec.backends.local.spares import Spare, SparePool
from kernelexec.common.text import listed
from kernelexec.config import Settings
from kernelexec.errors import PackageError
from kernelexec.execution.kernel import Kernel
from kernelexec.execution.transcript import Transcript
from kernelexec.sandbox.protocol import Template

_log = logging.getLogger(__name__)
_NAMES_SHOWN = 5


def slot_of(language: str, context: str) -> str:
    return f"{language}:{context}" if context else language


def language_of(slot: str) -> str:
    return slot.partition(":")[0]


def context_of(slot: str) -> str:
    return slot.partition(":")[2]


class Kernels:
    def __init__(self, spare: Spare, pool: SparePool, settings: Settings) -> None:
        self._sandbox = spare.sandbox
        self._pool = pool
        self._settings = settings
        self._by_slot = {settings.language: spare.kernel}
        self.new_transcript()

    def new_transcript(self) -> None:
        """What any kernel writes from now on belongs to the next cell."""
        self.transcript = Transcript(self._settings)
        for kernel in self._by_slot.values():
            kernel.sink = self.transcript

    async def get(self, slot: str, code: str = "") -> Kernel:
        """`code` is the cell that a new kernel would run first."""
        if slot not in self._by_slot:
            wanted = templates.for_cell(language_of(slot), code)
            await self._start(slot, self._pool.ready_template(wanted, self._settings))
        return self._by_slot[slot]

    async def replace_if_shadowed(self, slot: str) -> Kernel:
        """If a workspace file would have changed what a kernel preloaded, start one that has preloaded nothing."""
        kernel = self._by_slot[slot]
        reply = await kernel.ask("shadow_request")
        if not reply.get("is_shadowed"):
            return kernel
        _log.debug("Sandbox %s needs a bare kernel, as a file shadows a preloaded module", self._sandbox.id)
        self.forget(slot)
        await self._start(slot, templates.bare(language_of(slot)))
        return self._by_slot[slot]

    @contextlib.contextmanager
    def set_aside(self, slot: str) -> Iterator[None]:
        """Within the block, the slot gets a new kernel, which ends with the block."""
        kept = self._by_slot.pop(slot, None)
        try:
            yield
        finally:
            self.forget(slot)
            if kept:
                self._by_slot[slot] = kept

    def started(self) -> dict[str, Kernel]:
        """By slot. Some may have died since the last cell."""
        return dict(self._by_slot)

    def with_state(self) -> list[str]:
        return [slot for slot, kernel in self._by_slot.items() if kernel.has_state and kernel.exit_code is None]

    async def make_way_for(self, folder: str) -> None:
        """Before the Python packages in the sandbox's `folder` come into force."""
        for slot, kernel in self.started().items():
            if language_of(slot) != "python" or kernel.exit_code is not None:
                continue
            if not kernel.has_state:  # The next one starts with the packages in place.
                self.forget(slot)
                continue
            reply = await kernel.ask("replaced_request", {"folder": folder})
            if reply.get("modules"):
                names = listed([f"{name!s:.100}" for name in reply["modules"]], _NAMES_SHOWN)
                raise PackageError(
                    f"Nothing was installed: the session has loaded {names}, which would change version. "
                    "Install after reset(), or name the packages when you open the session."
                )

    async def _start(self, slot: str, template: Template) -> None:
        kernel = await self._pool.factory.start_kernel(self._sandbox, template, self._settings)
        kernel.sink = self.transcript
        self._by_slot[slot] = kernel

    def forget_dead(self) -> frozenset[str]:
        """Return the languages that have lost a state."""
        return self.forget(*(slot for slot, kernel in self._by_slot.items() if kernel.exit_code is not None))

    def forget_all(self) -> frozenset[str]:
        """Return the languages that have lost a state."""
        return self.forget(*self._by_slot)

    def forget(self, *slots: str) -> frozenset[str]:
        """End their kernels, and return the languages of those that had a state."""
        kernels = {slot: self._by_slot.pop(slot) for slot in slots if slot in self._by_slot}
        for kernel in kernels.values():
            kernel.close()
        return frozenset(language_of(slot) for slot, kernel in kernels.items() if kernel.has_state)
