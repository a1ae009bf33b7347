"""The proxy on the host that is a sandbox's only way out."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from kernelexec.common.sizes import KIB
from kernelexec.common.telemetry import error_name, ignoring
from kernelexec.sandbox.network.rules import Rules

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


async def _dial(rules: Rules, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reason = rules.refuses_name(host, port)
    if reason:
        raise _RefusedError(reason)
    failure: Exception = OSError("it has no address")
    for family, *_, place in await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM):
        address = str(place[0])
        _check_address(rules, host, port, family, address)
        try:  # By address, as a second look-up could give another.
            return await asyncio.wait_for(asyncio.open_connection(address, port), _CONNECT_SECONDS)
        except OSError as error:
            failure = error
    raise failure


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with ignoring(OSError, _log, "passing data through the proxy"):
        while not source.at_eof():
            target.write(await source.read(64 * KIB))
            await target.drain()
        target.write_eof()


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
    try:
        far_reader, far_writer = await _dial(rules, host, port)
    except _RefusedError as reason:
        _log.info("The proxy refused a host: %s", reason)  # The name is the cell's text, and could hold a secret.
        notice = f"The sandbox may not reach {host}: {reason}."
        notify(notice)
        writer.write(_refusal(HTTPStatus.FORBIDDEN, notice))
        return
    except (OSError, UnicodeError) as error:
        _log.debug("The proxy could not reach a host: %s", error_name(error))
        cause = "its name does not resolve" if isinstance(error, socket.gaierror | UnicodeError) else "no answer"
        writer.write(_refusal(HTTPStatus.BAD_GATEWAY, f"Cannot reach {host}: {cause}."))
        return
    if request:
        far_writer.write(request)
    else:
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
    upload = asyncio.create_task(_copy(reader, far_writer))
    try:
        await _copy(far_reader, writer)
    finally:
        upload.cancel()
        far_writer.transport.abort()
