"""The kernels of one sandbox: at most one for each language, started on first use."""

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
            self.forget(language)
            await self._start(templates.bare(language))
        return self._by_language[language]

    @contextlib.contextmanager
    def set_aside(self, language: str) -> Iterator[None]:
        """Within the block, the language gets a new kernel, which ends with the block."""
        kept = self._by_language.pop(language, None)
        try:
            yield
        finally:
            if language in self._by_language:
                self.forget(language)
            if kept:
                self._by_language[language] = kept

    def started(self) -> dict[str, Kernel]:
        """By language. Some may have died since the last cell."""
        return dict(self._by_language)

    def with_state(self) -> list[str]:
        return [name for name, kernel in self._by_language.items() if kernel.has_state and kernel.exit_code is None]

    async def make_way_for(self, folder: str) -> None:
        """Before the Python packages in the sandbox's `folder` come into force."""
        kernel = self._by_language.get("python")
        if kernel is None or kernel.exit_code is not None:
            return
        if not kernel.has_state:  # The next one starts with the packages in place.
            self.forget("python")
            return
        reply = await kernel.ask("replaced_request", {"folder": folder})
        if reply.get("modules"):
            names = listed([f"{name!s:.100}" for name in reply["modules"]], _NAMES_SHOWN)
            raise PackageError(
                f"Nothing was installed: the session has loaded {names}, "
                "which would change version. Install after reset(), or name the packages when you open the session."
            )

    async def _start(self, template: Template) -> None:
        kernel = await self._pool.factory.start_kernel(self._sandbox, template, self._settings)
        kernel.sink = self.transcript
        self._by_language[template.language] = kernel

    def forget_dead(self) -> frozenset[str]:
        """Return the languages that have lost their state."""
        dead = [language for language, kernel in self._by_language.items() if kernel.exit_code is not None]
        return self.forget(*dead)

    def forget_all(self) -> frozenset[str]:
        """Return the languages that have lost their state."""
        return self.forget(*self._by_language)

    def forget(self, *languages: str) -> frozenset[str]:
        """End their kernels, and return those that had a state."""
        kernels = {language: self._by_language.pop(language) for language in languages}
        for kernel in kernels.values():
            kernel.close()
        return frozenset(language for language, kernel in kernels.items() if kernel.has_state)
