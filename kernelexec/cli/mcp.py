"""`kernelexec mcp`"""

from __future__ import annotations

import argparse
import asyncio
import secrets
import time
from pathlib import Path

from platformdirs import user_data_path

from ..interpreter import AsyncInterpreter
from ..result import Result
from ..session import AsyncSession
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sessions", action=argparse.BooleanOptionalAction, default=True, help="offer sessions by handle"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where files and notebooks are saved (default: the user's data folder)",
    )
    options.add_files(parser)
    options.add_tools(parser)
    options.add_url(parser)
    options.add_settings(parser)


async def _serve(box: AsyncInterpreter, arguments: argparse.Namespace) -> None:
    from mcp.server.stdio import stdio_server

    from ..agents.handles import Handles
    from ..agents.mcp import McpTools

    folder = (arguments.out or user_data_path("kernelexec") / time.strftime("%Y%m%d-%H%M%S")).absolute()

    async def export(_handle: str, session: AsyncSession) -> str:
        return f"Saved {await session.save_notebook(folder / f'session-{secrets.token_hex(4)}.ipynb')}"

    def save_files(result: Result) -> str | None:
        try:
            paths = [str(attachment.save(folder)) for attachment in result.attachments]
        except OSError as error:
            return f"[The files could not be saved for the user: {error}]"
        return f"[Saved for the user: {', '.join(map(repr, paths[:20]))}]" if paths else None

    handles = Handles() if arguments.sessions else None
    tools = McpTools(
        box,
        handles,
        export,
        save_files,
        files=options.given_files(arguments),
        tools=options.given_tools(arguments),
    )
    async with box, stdio_server() as (reader, writer):
        tools.warm()
        await tools.server.run(reader, writer, tools.server.create_initialization_options())


def main(arguments: argparse.Namespace) -> int:
    asyncio.run(_serve(options.open_core(arguments), arguments))
    return 0
