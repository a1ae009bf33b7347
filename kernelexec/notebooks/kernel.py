"""The kernel that Jupyter starts on the host. It runs no code itself, and forwards each cell to a session."""

from __future__ import annotations

from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

from kernelexec import __version__
from kernelexec.api.blocking import Interpreter
from kernelexec.common.languages import LANGUAGES
from kernelexec.errors import KernelExecError
from kernelexec.result import Chunk


class ForwardingKernel(Kernel):
    implementation = "kernelexec"
    implementation_version = __version__
    banner = "A kernelexec session: cells run in a sandbox."

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._box = Interpreter(spares=0)
        self._session = self._box.session()
        language = LANGUAGES[self._box.offer().settings.language]
        self.language_info = {**language.notebook.language_info, "version": ""}

    def _publish(self, chunk: Chunk) -> None:
        stream = "stdout" if chunk.kind == "stdout" else "stderr"
        content = dict(chunk.output or {"name": stream, "text": str(chunk)})
        if "execution_count" in content:
            content["execution_count"] = self.execution_count
        self.send_response(self.iopub_socket, content.pop("output_type", "stream"), content)  # type: ignore[no-untyped-call]

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        reply = {
            "status": "ok",
            "execution_count": self.execution_count,
            "payload": [],
            "user_expressions": {},
        }
        try:
            error = self._session.run(code, on_output=None if silent else self._publish).error
            if error is None:
                return reply
            failure = {"ename": error.name, "evalue": error.message, "traceback": error.traceback.split("\n")}
        except (KeyboardInterrupt, KernelExecError) as stopped:
            name = type(stopped).__name__
            failure = {"ename": name, "evalue": str(stopped), "traceback": [f"{name}: {stopped}"]}
            self.send_response(self.iopub_socket, "error", failure)  # type: ignore[no-untyped-call]
        return {"status": "error", "execution_count": self.execution_count, **failure}

    async def do_complete(self, code: str, cursor_pos: int) -> dict[str, Any]:
        nothing = {
            "status": "ok",
            "matches": [],
            "cursor_start": cursor_pos,
            "cursor_end": cursor_pos,
            "metadata": {},
        }
        return nothing | self._session.complete(code, cursor_pos)

    async def do_shutdown(self, restart: bool) -> dict[str, Any]:
        self._box.close()
        return {"status": "ok", "restart": restart}


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=ForwardingKernel, capture_fd_output=False)
