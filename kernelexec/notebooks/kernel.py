"""The kernel that Jupyter starts on the host. It runs no code itself, and forwards each cell to a session."""

from __future__ import annotations

import logging
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

from kernelexec import __version__
from kernelexec.api import jupyter_messages
from kernelexec.api.blocking import Interpreter
from kernelexec.common.telemetry import ignoring
from kernelexec.config import Settings, load_settings
from kernelexec.errors import KernelExecError
from kernelexec.notebooks.kernel_files import KernelFiles
from kernelexec.notebooks.saving import limits_for_every_file
from kernelexec.result import Chunk, Result

_log = logging.getLogger("kernelexec.notebooks.kernel")
_YEAR_SECONDS = 365 * 24 * 3600


def _no_deadline(settings: Settings) -> dict[str, Any]:
    """A person can interrupt, so a cell has only the limit that was asked for."""
    if "max_timeout" in settings.model_fields_set:
        return {"timeout": settings.timeout or settings.max_timeout}
    return {"timeout": settings.timeout or _YEAR_SECONDS, "max_timeout": _YEAR_SECONDS}


class ForwardingKernel(Kernel):
    implementation = jupyter_messages.IMPLEMENTATION
    implementation_version = __version__
    banner = jupyter_messages.BANNER

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        settings = load_settings()
        self._box = Interpreter(spares=0, **_no_deadline(settings), **limits_for_every_file(settings))
        assert self.session
        connection = self.parent.connection_file.encode() + self.session.key  # type: ignore[union-attr]
        self._files = None if settings.workdir else KernelFiles(connection)
        self._session = self._box.session(files=self._files.from_before_restart if self._files else None)
        self._has_run = False
        self.language_info = jupyter_messages.language_info(settings.language)

    def _publish(self, chunk: Chunk) -> None:
        self.send_response(self.iopub_socket, *jupyter_messages.output_message(chunk, self.execution_count))  # type: ignore[no-untyped-call]

    def _run(self, code: str, *, silent: bool) -> Result:
        self._has_run = True
        closing: list[Chunk] = []  # The error and what follows it, which wait for the result.

        def hear(chunk: Chunk) -> None:
            if closing or chunk.kind == "error":
                closing.append(chunk)
            else:
                self._publish(chunk)

        try:
            result = self._session.run(code, on_output=None if silent else hear)
        except KeyboardInterrupt:
            self._save_files(None)
            raise
        if self._files:
            hint = self._files.hint_for(result)
            if hint and closing and closing[0].output:
                closing[0].output["traceback"].append(f"[{hint}]")
        for chunk in closing:
            self._publish(chunk)
        self._save_files(result)
        return result

    def _save_files(self, result: Result | None) -> None:
        notice = self._files.save(self._session, result) if self._files else None
        if notice:
            self._publish(Chunk(f"[{notice}]\n", "notice"))

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            failure = jupyter_messages.failure_in(self._run(code, silent=silent))
        except (KeyboardInterrupt, KernelExecError) as stopped:
            failure = jupyter_messages.failure_from(stopped)
            self.send_response(self.iopub_socket, "error", failure)  # type: ignore[no-untyped-call]
        return jupyter_messages.execute_reply(self.execution_count, failure)

    async def do_complete(self, code: str, cursor_pos: int) -> dict[str, Any]:
        return jupyter_messages.complete_reply(cursor_pos, self._session.complete(code, cursor_pos))

    async def do_inspect(self, code: str, cursor_pos: int, *_: Any, **__: Any) -> dict[str, Any]:
        return jupyter_messages.inspect_reply(self._session.inspect(code, cursor_pos))

    async def do_shutdown(self, restart: bool) -> dict[str, Any]:
        with ignoring((KernelExecError, OSError), _log, "saving a kernel's last files"):
            if self._files and self._has_run:
                self._files.end(self._session, restart=restart)
        self._session.close()
        self._box.close()
        return {"status": "ok", "restart": restart}


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=ForwardingKernel, capture_fd_output=False)
