"""What a request for a sandbox asks of the settings. A restriction that cannot be kept is refused."""

from __future__ import annotations

from typing import Any

from kernelexec.common.sizes import MIB
from kernelexec.server.e2b.models import Network, NewSandbox
from kernelexec.server.wire_protocol import unsupported

_ALL_TRAFFIC = "0.0.0.0/0"
_NO_NETWORK: dict[str, Any] = {"allow_internet": False, "allow_hosts": []}


def asked_settings(body: NewSandbox) -> dict[str, Any]:
    for name, value in (("volumes", body.volume_mounts), ("E2B's MCP gateway", body.mcp), ("IAM tokens", body.iam)):
        if value:
            raise unsupported(name)
    asked: dict[str, Any] = {"language": "python", "env": body.env_vars or {}}
    if body.cpu_count is not None:
        asked["cpus"] = body.cpu_count
    if body.memory_mb is not None:
        asked["memory"] = body.memory_mb * MIB
    return asked | _network_settings(body.network or Network(), is_closed=body.allow_internet_access is False)


def _network_settings(network: Network, *, is_closed: bool) -> dict[str, Any]:
    """Older SDKs ask for the internet by default. So to ask for it gives what the server allows, which may be none."""
    if network.rules or network.egress_proxy:
        raise unsupported("rules or a proxy for a sandbox's requests")
    denied = network.deny_out or []
    if is_closed or _ALL_TRAFFIC in denied:
        return _NO_NETWORK | {"allow_hosts": network.allow_out or []}
    if denied:
        raise unsupported(f"denying some addresses. Deny {_ALL_TRAFFIC}, and allow the hosts that are needed")
    return {}
