"""The proxy on the host that is a sandbox's only way out, and the rules that it applies."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

PROXY_PORT = 61080  # Above the range that Linux hands out.
_WEB_PORTS = (80, 443, 8080, 8443)
_HOP_HEADERS = re.compile(rb"(?i)(host|connection|keep-alive|proxy-[a-z-]+)\s*:")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Cloud metadata that is not on a link-local address: Azure's, Alibaba's, Oracle's and AWS's for IPv6.
_METADATA = frozenset(
    map(ipaddress.ip_address, ("168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254"))
)

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


@dataclass(frozen=True)
class Rules:
    internet: bool
    hosts: tuple[str, ...]

    def names(self, host: str, port: int) -> bool:
        shown = f"[{host}]" if ":" in host else host
        return any(
            name == entry or (entry.startswith("*.") and name.endswith(entry[1:]))
            for entry in self.hosts
            for name in (shown, f"{shown}:{port}")
        )

    def refuses_name(self, host: str, port: int) -> str | None:
        """Checked before the name is looked up, since a look-up alone can carry data out."""
        if self.names(host, port):
            return None
        if not self.internet:
            return "it is not in allow_hosts"
        return None if port in _WEB_PORTS else f"port {port} is not a web port"

    def refuses_address(self, host: str, port: int, text: str, *, is_own: bool) -> str | None:
        address = _unwrapped(ipaddress.ip_address(text))
        metadata = address.is_link_local or address in _METADATA
        if self.names(host, port):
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


def parse_request(head: bytes) -> tuple[str, int, bytes | None]:
    """The host, the port, and what to send there first, or None for a tunnel. Raises ValueError."""
    line, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    if not (request := re.fullmatch(rb"([A-Z]+) ([!-~]+) (HTTP/1\.[01])", line)):
        raise ValueError("not an HTTP request")
    method, target, version = (part.decode() for part in request.groups())
    url = urlsplit(f"https://{target}" if method == "CONNECT" else target)
    host = (url.hostname or "").rstrip(".")
    if not re.fullmatch(r"[a-z0-9._:-]{1,253}", host) or (method != "CONNECT" and url.scheme != "http"):
        raise ValueError("not a request for an http or https URL")
    if method == "CONNECT":
        return host, url.port or 443, None
    # The Host header is the name that was checked, and the connection serves this one request.
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    start = (
        f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close".encode()
    )
    kept = [header for header in headers if not _HOP_HEADERS.match(header)]
    return host, url.port or 80, b"\r\n".join([start, *kept, b"", b""])


class _RefusedError(Exception):
    pass


def _is_own(family: int, address: str) -> bool:
    """Whether the address is one of this machine's. Connecting a UDP socket only looks up the route."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return bool(probe.getsockname()[0] == address)
    return False


async def _dial(rules: Rules, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if reason := rules.refuses_name(host, port):
        raise _RefusedError(reason)
    failure: Exception = OSError("it has no address")
    for family, _, _, _, place in await asyncio.get_running_loop().getaddrinfo(
        host, port, type=socket.SOCK_STREAM
    ):
        address = str(place[0])
        reason = rules.refuses_address(host, port, address, is_own=False)
        if reason := reason or rules.refuses_address(host, port, address, is_own=_is_own(family, address)):
            raise _RefusedError(reason)
        try:  # By address: a second look-up could give another.
            return await asyncio.wait_for(asyncio.open_connection(address, port), 10)
        except OSError as error:
            failure = error
    raise failure


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            target.write(data)
            await target.drain()
        target.write_eof()


async def serve_proxy(
    rules: Rules, notify: Callable[[str], None], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    def answer(status: int, text: str) -> None:
        head = f"HTTP/1.1 {status} {text}\r\nContent-Length: {len(text) + 1}\r\nConnection: close"
        writer.write(f"{head}\r\n\r\n{text}\n".encode())

    try:
        host, port, first = parse_request(await reader.readuntil(b"\r\n\r\n"))
    except (ValueError, EOFError, asyncio.LimitOverrunError):
        return answer(400, "Not a request that the proxy can serve")
    try:
        far_reader, far_writer = await _dial(rules, host, port)
    except _RefusedError as reason:
        notify(text := f"The sandbox may not reach {host}: {reason}.")
        return answer(403, text)
    except (OSError, UnicodeError) as error:
        why = (
            "its name does not resolve" if isinstance(error, socket.gaierror | UnicodeError) else "no answer"
        )
        return answer(502, f"Cannot reach {host}: {why}.")
    if first:
        far_writer.write(first)
    else:
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
    upload = asyncio.create_task(_copy(reader, far_writer))
    try:
        await _copy(far_reader, writer)
    finally:
        upload.cancel()
        far_writer.transport.abort()
