"""`kernelexec serve`"""

from __future__ import annotations

import argparse
import asyncio
import os
import secrets
import signal
import socket
import sys

from pydantic import ByteSize, NonNegativeInt, TypeAdapter

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.cli import options
from kernelexec.common import heap
from kernelexec.config.settings import without_none
from kernelexec.errors import InputError

_FRONT_PROGRAM = "kernelexec.cli.front"


def size(text: str) -> int:
    return TypeAdapter(ByteSize).validate_python(text)


def count(text: str) -> int:
    return TypeAdapter(NonNegativeInt).validate_python(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run cells on the nodes of this Ray cluster")
    parser.add_argument("--max-body", type=size, metavar="SIZE", help="the largest request (default: 256MiB)")
    parser.add_argument("--fronts", type=count, metavar="N", help="processes that answer calls (default: by the load)")
    parser.add_argument("--tenants", metavar="FILE", help="a TOML file of named tokens, with their quotas")
    parser.add_argument("--list-sessions", action="store_true", help="let the server's own token list its sessions")
    options.add_parking(parser)
    options.add_tools(parser)
    options.add_settings(parser)


async def _serve(box: AsyncInterpreter, listener: socket.socket, arguments: argparse.Namespace) -> None:
    from kernelexec.server.app import create_app
    from kernelexec.server.fronts.server import BACKLOG, Server
    from kernelexec.server.tenants import load_tenants

    tenants = load_tenants(arguments.tenants) if arguments.tenants else []
    given = os.environ.get("KERNELEXEC_TOKEN", "").strip()
    token = given or (None if tenants else f"e2b_{secrets.token_hex(20)}")  # Some of E2B's SDKs take no other shape.
    chosen = without_none({"max_body": arguments.max_body, "list_sessions": arguments.list_sessions})
    app = create_app(box, token, tenants=tenants, tools=options.given_tools(arguments), **chosen)
    await box.warm()
    server = Server(box, app, fronts=arguments.fronts, front_program=_FRONT_PROGRAM, log_level=arguments.log_level)
    host, port = listener.getsockname()[:2]
    if token and not given:
        print(f"Token: {token}", file=sys.stderr)
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has drained.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A terminal that closes must not cost the sessions.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    listener.listen(BACKLOG)
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
    async with box:  # If uvicorn fails, it does not close it.
        await server.serve([listener])


def _bound_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}.") from None
    return listener


def main(arguments: argparse.Namespace) -> int:
    settings = options.parking_defaults(arguments, "serve") | options.given_settings(arguments)
    listener = _bound_socket(arguments.host, arguments.port)
    if arguments.ray:
        from kernelexec.cluster import connect_async

        box = connect_async(arguments.ray, **settings)
    else:
        heap.use_one_arena()  # Python's threads take turns anyway, unlike Ray's.
        box = AsyncInterpreter(**settings)
    asyncio.run(_serve(box, listener, arguments))
    return 0
