"""The kernels of one sandbox: at most one for each language, started on first use."""

from __future__ import annotations

import logging

from kernelexec.backends.local import templates
from kernelexec.backends.local.spares import Spare, SparePool
from kernelexec.config import Settings
from kernelexec.execution.kernel import Kernel
from kernelexec.execution.transcript import Transcript
from kernelexec.sandbox.protocol import Template

_log = logging.getLogger(__name__)


class Kernels:
    def __init__(self, spare: Spare, pool: SparePool, settings: Settings) -> None:
        self._sandbox = spare.sandbox
        self._pool = pool
        self._settings = settings
        self._by_language = {settings.language: spare.kernel}
        self.new_transcript()

    def new_transcript(self) -> None:
        """What any kernel writes from now on belongs to the next cell."""
        self.transcript = Transcript(self._settings)
        for kernel in self._by_language.values():
            kernel.sink = self.transcript

    async def get(self, language: str, code: str = "") -> Kernel:
        """`code` is the cell that a new kernel would run first."""
        if language not in self._by_language:
            await self._start(self._pool.ready_template(templates.for_cell(language, code), self._settings))
        return self._by_language[language]

    async def replace_if_shadowed(self, language: str) -> Kernel:
        """If a workspace file would have changed what a kernel preloaded, start one that has preloaded nothing."""
        reply = await self._by_language[language].ask("shadow_request")
        if reply.get("is_shadowed"):
            _log.debug("Sandbox %s needs a bare kernel, as a file shadows a preloaded module", self._sandbox.id)
            self._forget(language)
            await self._start(templates.bare(language))
        return self._by_language[language]

    async def _start(self, template: Template) -> None:
        kernel = await self._pool.factory.start_kernel(self._sandbox, template, self._settings)
        kernel.sink = self.transcript
        self._by_language[template.language] = kernel

    def forget_dead(self) -> frozenset[str]:
        """Return the languages that have lost their state."""
        dead = [language for language, kernel in self._by_language.items() if kernel.exit_code is not None]
        return self._forget(*dead)

    def forget_all(self) -> frozenset[str]:
        """Return the languages that have lost their state."""
        return self._forget(*self._by_language)

    def _forget(self, *languages: str) -> frozenset[str]:
        kernels = {language: self._by_language.pop(language) for language in languages}
        for kernel in kernels.values():
            kernel.close()
        return frozenset(language for language, kernel in kernels.items() if kernel.has_state)
