"""What the host gives a sandbox once it is claimed: variables, its tools, and a way to the network."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kernelexec.common.tasks import BackgroundTasks
from kernelexec.config import Settings
from kernelexec.execution.tool_calls import MAX_TOOL_BYTES, TOOL_PORT, ToolServer
from kernelexec.execution.toolbox import Toolbox
from kernelexec.guest.constants import CERTIFICATES
from kernelexec.images.index import certificates
from kernelexec.sandbox.environment import variables_read_at_start
from kernelexec.sandbox.network.ports import Port, serve_port
from kernelexec.sandbox.network.proxy import serve_proxy
from kernelexec.sandbox.network.rules import PROXY_PORT, Rules
from kernelexec.sandbox.protocol import Sandbox

_PROXY = Port(PROXY_PORT, most_connections=64, longest_line=1 << 16)
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
_SPARE_TOOL_CONNECTIONS = 4


class HostServices:
    def __init__(self, settings: Settings, toolbox: Toolbox | None) -> None:
        self.tools = ToolServer(toolbox, settings.tool_concurrency) if toolbox else None
        self._settings = settings
        self._tool_descriptions = toolbox.descriptions if toolbox else {}
        self._variables: dict[str, str] = {}
        self._certificates: str | None = None
        self._servers = BackgroundTasks()

    @property
    def reach_outside(self) -> bool:
        """Whether a cell can have an effect beyond its sandbox."""
        return self.tools is not None or self._settings.has_network or self._settings.workdir is not None

    @property
    def kernel_setup(self) -> dict[str, Any]:
        """Sent to each kernel with its first cell. A spare is made before any of it is known."""
        read_at_start = variables_read_at_start(self._settings)
        later_variables = {name: value for name, value in self._settings.env.items() if name not in read_at_start}
        return {
            "variables": self._variables | later_variables,
            "tools": self._tool_descriptions,
            "certificates": self._certificates,
        }

    async def start(self, sandbox: Sandbox, notify: Callable[[str], None]) -> None:
        """`notify` is given a notice for the running cell's result."""
        if self.tools:
            await self._start_tools(sandbox, self.tools)
        if self._settings.has_network:
            await self._start_proxy(sandbox, notify)

    async def _start_tools(self, sandbox: Sandbox, tools: ToolServer) -> None:
        slots = self._settings.tool_concurrency
        self._variables.update(KERNELEXEC_TOOL_PORT=str(TOOL_PORT), KERNELEXEC_TOOL_SLOTS=str(slots))
        # Python keeps as many connections idle as may be in use, and the other languages need theirs.
        port = Port(TOOL_PORT, most_connections=2 * slots + _SPARE_TOOL_CONNECTIONS, longest_line=MAX_TOOL_BYTES)
        await sandbox.listen(port.number)
        self._servers.start(serve_port(sandbox, port, tools.serve))

    async def _start_proxy(self, sandbox: Sandbox, notify: Callable[[str], None]) -> None:
        rules = Rules(self._settings.allow_internet, self._settings.allow_hosts)
        self._variables.update(rules.variables())
        bundle = certificates()
        if bundle:
            self._certificates = public_part(bundle.read_text(errors="replace"))
            self._variables.update(dict.fromkeys(_CERTIFICATE_VARIABLES, CERTIFICATES))
        await sandbox.listen(_PROXY.number)
        self._servers.start(serve_port(sandbox, _PROXY, functools.partial(serve_proxy, rules, notify)))

    async def close(self) -> None:
        self._servers.cancel()
        await self._servers.wait()


def public_part(bundle: str) -> str:
    """The certificates alone, in case the file holds a key as well."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    return "".join(f"{begin}{block.partition(end)[0]}{end}\n" for block in bundle.split(begin)[1:])
