"""The proxy on the host that is a sandbox's only way out."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.common.threads import in_thread
from kernelexec.sandbox.network.exchange import Exchange
from kernelexec.sandbox.network.rules import Rules
from kernelexec.sandbox.network.upstream import Streams, Upstream, UpstreamError, authority

_log = logging.getLogger(__name__)
_REQUEST_LINE = re.compile(rb"([A-Z]+) ([!-~]+) (HTTP/1\.[01])")
_HOST = re.compile(r"[a-z0-9._:-]{1,253}")
_HOP_HEADER = re.compile(rb"(?i)(host|connection|keep-alive|proxy-[a-z-]+)\s*:")
_HTTP_PORT, _HTTPS_PORT, _DISCARD_PORT = 80, 443, 9
_CONNECT_SECONDS = 10


def parse_request(head: bytes) -> tuple[str, int, bytes | None]:
    """The host, the port, and what to send there first, or None for a tunnel. Raises ValueError."""
    line, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    request = _REQUEST_LINE.fullmatch(line)
    if not request:
        raise ValueError("not an HTTP request")
    method, target, version = (part.decode() for part in request.groups())
    is_tunnel = method == "CONNECT"
    url = urlsplit(f"https://{target}" if is_tunnel else target)
    host = (url.hostname or "").rstrip(".")
    if not _HOST.fullmatch(host) or not (is_tunnel or url.scheme == "http"):
        raise ValueError("not a request for an http or https URL")
    if is_tunnel:
        return host, url.port or _HTTPS_PORT, None
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # The Host header is the name that was checked, and the connection serves this one request.
    own_lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    kept_headers = [header for header in headers if not _HOP_HEADER.match(header)]
    return host, url.port or _HTTP_PORT, b"\r\n".join([*map(str.encode, own_lines), *kept_headers, b"", b""])


class _RefusedError(Exception):
    pass


def _is_own(family: int, address: str) -> bool:
    """Whether the address is one of this machine's. Connecting a UDP socket only looks up the route."""
    with ignoring(OSError, _log, "looking up a route"), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _DISCARD_PORT))
        return bool(probe.getsockname()[0] == address)
    return False


def _check_address(rules: Rules, host: str, port: int, family: int, address: str) -> None:
    # The route is looked up only for an address that the other rules let through.
    reason = rules.refuses_address(host, port, address, is_own=False)
    reason = reason or rules.refuses_address(host, port, address, is_own=_is_own(family, address))
    if reason:
        raise _RefusedError(reason)


async def _checked_addresses(rules: Rules, host: str, port: int) -> list[str]:
    places = await in_thread(socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
    for family, *_, place in places:
        _check_address(rules, host, port, family, str(place[0]))
    return [str(place[0]) for *_, place in places]


async def _dial(rules: Rules, host: str, port: int, request: bytes | None) -> Streams:
    """Return a connection on which `request` has been sent."""
    reason = rules.refuses_name(host, port)
    if reason:
        raise _RefusedError(reason)
    upstream = Upstream.for_host(host, port, is_tunnel=request is None)
    if upstream and rules.is_named(host, port):
        with ignoring(socket.gaierror, _log, "looking up a named host, which the host's own proxy may know"):
            await _checked_addresses(rules, host, port)
        return await asyncio.wait_for(_through(upstream, host, port, request), _CONNECT_SECONDS)
    failure: Exception = OSError("it has no address")
    for address in await _checked_addresses(rules, host, port):
        try:  # By address, as a second look-up could give another.
            connecting = upstream.tunnel(address, port) if upstream else asyncio.open_connection(address, port)
            reader, writer = await asyncio.wait_for(connecting, _CONNECT_SECONDS)
        except OSError as error:
            failure = error
        else:
            writer.write(request or b"")
            return reader, writer
    raise failure


async def _through(upstream: Upstream, host: str, port: int, request: bytes | None) -> Streams:
    if request is None:
        return await upstream.tunnel(host, port)
    method, _, rest = request.partition(b" ")
    if method == b"TRACE":  # The answer would repeat the password.
        raise _RefusedError("TRACE is not passed on")
    reader, writer = await upstream.connect()
    rest_of_line, _, headers = rest.partition(b"\r\n")
    origin = authority(host, port).encode()
    writer.write(b"%b http://%b%b\r\n%b%b" % (method, origin, rest_of_line, upstream.authorization, headers))
    return reader, writer


def _refusal(status: HTTPStatus, text: str) -> bytes:
    """The text is in the status line too, which is all that a client shows of a refused tunnel."""
    head = f"HTTP/1.1 {status.value} {text}\r\nContent-Length: {len(text) + 1}\r\nConnection: close"
    return f"{head}\r\n\r\n{text}\n".encode()


async def serve_proxy(
    rules: Rules, notify: Callable[[str], None], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Serve one connection from a sandbox. `notify` is given a notice for the cell's result."""
    try:
        host, port, request = parse_request(await reader.readuntil(b"\r\n\r\n"))
    except (ValueError, EOFError, asyncio.LimitOverrunError):
        writer.write(_refusal(HTTPStatus.BAD_REQUEST, "Not a request that the proxy can serve"))
        return
    exchange = Exchange(reader, writer)
    try:
        await exchange.run(_dial(rules, host, port, request), b"" if request else b"HTTP/1.1 200 Connected\r\n\r\n")
    except _RefusedError as reason:
        _log.info("The proxy refused a host: %s", reason)  # The name is the cell's text, and could hold a secret.
        notice = f"The sandbox may not reach {host}: {reason}."
        notify(notice)
        writer.write(_refusal(HTTPStatus.FORBIDDEN, notice))
    except (OSError, UnicodeError) as error:
        if exchange.has_connected:
            raise
        _log.debug("The proxy could not reach a host: %s", error_name(error))
        writer.write(_refusal(HTTPStatus.BAD_GATEWAY, f"Cannot reach {host}: {_cause_of(error)}."))


def _cause_of(error: Exception) -> str:
    if isinstance(error, UpstreamError):
        return str(error)
    return "its name does not resolve" if isinstance(error, socket.gaierror | UnicodeError) else "no answer"
