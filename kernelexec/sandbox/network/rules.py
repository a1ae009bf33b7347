"""Which hosts and addresses a sandbox may reach. Nothing here touches the network."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass

PROXY_PORT = 61080  # Above the range that Linux hands out.
_WEB_PORTS = (80, 443, 8080, 8443)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Cloud metadata that is not on a link-local address: Azure's, Alibaba's, Oracle's and AWS's for IPv6.
_METADATA = frozenset(map(ipaddress.ip_address, ("168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254")))

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(int(address) % 2**32)
    return address.ipv4_mapped or address.sixtofour or address


@dataclass(frozen=True)
class Rules:
    internet: bool
    hosts: tuple[str, ...]

    def is_named(self, host: str, port: int) -> bool:
        shown = f"[{host}]" if ":" in host else host
        return any(
            name == entry or (entry.startswith("*.") and name.endswith(entry[1:]))
            for entry in self.hosts
            for name in (shown, f"{shown}:{port}")
        )

    def refuses_name(self, host: str, port: int) -> str | None:
        """Checked before the name is looked up, since a look-up alone can carry data out."""
        if self.is_named(host, port):
            return None
        if not self.internet:
            return "it is not in allow_hosts"
        return None if port in _WEB_PORTS else f"port {port} is not a web port"

    def refuses_address(self, host: str, port: int, text: str, *, is_own: bool) -> str | None:
        address = _unwrapped(ipaddress.ip_address(text))
        metadata = address.is_link_local or address in _METADATA
        if self.is_named(host, port):
            return "it leads to cloud metadata" if metadata and host != text else None
        special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
        if metadata or special or is_own or not address.is_global:
            return "it is not a public address"
        return None

    def variables(self) -> dict[str, str]:
        """What makes the usual clients use the proxy. Loopback is the cell's own, unless it is a named host."""
        named = {entry.partition(":")[0] for entry in self.hosts}
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{PROXY_PORT}")
        proxies["no_proxy"] = ",".join(name for name in ("localhost", "127.0.0.1") if name not in named)
        return proxies | {name.upper(): value for name, value in proxies.items()}
