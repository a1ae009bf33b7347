"""What a sandbox is given once it is claimed: variables, tools and a way to the network."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from ..config import Settings
from ..execution.tool_calls import MAX_TOOL_BYTES, TOOL_PORT, ToolServer
from ..sandbox import services
from ..sandbox.runtime import Sandbox
from ..tools import Toolbox
from .site import start_variables

_PROXY_CONNECTIONS = 64
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")


class Wiring:
    def __init__(self, settings: Settings, toolbox: Toolbox | None) -> None:
        self._settings = settings
        self._servers: list[asyncio.Task[None]] = []
        self.tools = ToolServer(toolbox, settings.tool_concurrency) if toolbox else None
        descriptions = {name: tool.description for name, tool in toolbox.tools.items()} if toolbox else {}
        # Sent to each kernel with its first cell.
        self.claim: dict[str, Any] = {"variables": {}, "tools": descriptions, "certificates": None}

    async def connect(self, sandbox: Sandbox, notify: Callable[[str], None]) -> None:
        settings, variables = self._settings, self.claim["variables"]
        if self.tools:
            variables.update(
                KERNELEXEC_TOOL_PORT=str(TOOL_PORT), KERNELEXEC_TOOL_SLOTS=str(settings.tool_concurrency)
            )
            await self._serve(
                sandbox, TOOL_PORT, self.tools.serve, 2 * settings.tool_concurrency + 4, MAX_TOOL_BYTES
            )
        if settings.has_network:
            from ..images.index import certificates
            from ..sandbox.egress import PROXY_PORT, Rules, serve_proxy

            rules = Rules(settings.allow_internet, settings.allow_hosts)
            variables.update(rules.variables())
            if bundle := certificates():
                self.claim["certificates"] = public_part(bundle.read_text(errors="replace"))
                variables.update(dict.fromkeys(_CERTIFICATE_VARIABLES, "/run/certificates.pem"))
            await self._serve(
                sandbox,
                PROXY_PORT,
                functools.partial(serve_proxy, rules, notify),
                _PROXY_CONNECTIONS,
                1 << 16,
            )
        variables.update(
            (name, settings.env[name]) for name in settings.env.keys() - start_variables(settings)
        )

    async def _serve(
        self, sandbox: Sandbox, port: int, handle: services.Handler, connections: int, line_limit: int
    ) -> None:
        await sandbox.listen(port)
        self._servers.append(
            asyncio.create_task(
                services.serve(sandbox, port, handle, connections=connections, line_limit=line_limit)
            )
        )

    async def close(self) -> None:
        for server in self._servers:
            server.cancel()
        await asyncio.gather(*self._servers, return_exceptions=True)


def public_part(bundle: str) -> str:
    """The certificates alone, in case the file holds a key as well."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    return "".join(f"{begin}{block.partition(end)[0]}{end}\n" for block in bundle.split(begin)[1:])
