"""The operator's own proxy, as the host's `http_proxy`, `https_proxy` and `no_proxy` name it."""

from __future__ import annotations

import asyncio
import base64
import re
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_PORTS = {"http": 80, "https": 443}


class UpstreamError(OSError):
    """Its message is for the cell, and so has neither the proxy's address nor its password."""


@dataclass(frozen=True)
class Upstream:
    url: str = field(repr=False)

    @classmethod
    def for_host(cls, host: str, port: int, *, is_tunnel: bool) -> Upstream | None:
        proxies = urllib.request.getproxies_environment()
        url = proxies.get("https" if is_tunnel else "http") or proxies.get("all")
        if not url or urllib.request.proxy_bypass_environment(authority(host, port), proxies):  # type: ignore[attr-defined]
            return None
        url = url if "://" in url else f"http://{url}"
        return cls(url) if url.partition(":")[0].lower() in _PORTS else None  # Such as SOCKS, which is not spoken.

    @property
    def authorization(self) -> bytes:
        """A header's line, or nothing."""
        parts = urlsplit(self.url)
        if parts.username is None:
            return b""
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(pair.encode())

    async def connect(self) -> Streams:
        try:
            parts = urlsplit(self.url)
            port = parts.port or _PORTS[parts.scheme]
            return await asyncio.open_connection(parts.hostname, port, ssl=parts.scheme == "https")
        except ValueError:
            raise UpstreamError("the host's own proxy has no proper URL") from None
        except OSError:
            raise UpstreamError("the host's own proxy does not answer") from None

    async def tunnel(self, host: str, port: int) -> Streams:
        reader, writer = await self.connect()
        try:
            target = authority(host, port).encode()
            writer.write(b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self.authorization))
            try:
                status = _STATUS.match(await reader.readuntil(b"\r\n\r\n"))
            except (EOFError, asyncio.LimitOverrunError):
                status = None
            if not (status and status[1].startswith(b"2")):
                raise UpstreamError(f"the host's own proxy answered {status[1].decode() if status else 'nothing'}")
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
