"""`kernelexec mcp`"""

from __future__ import annotations

import argparse
import asyncio
import os
import secrets
import signal
import sys
import time
from pathlib import Path

from platformdirs import user_data_path

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.keeping.base import Keeper
from kernelexec.api.portal import CoreTask
from kernelexec.api.session import AsyncSession
from kernelexec.cli import options
from kernelexec.common.names import by_importance
from kernelexec.common.tasks import BackgroundTasks
from kernelexec.common.text import listed
from kernelexec.notebooks.saving import unsaved
from kernelexec.result import Result

_PATHS_SHOWN = 20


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
    options.add_parking(parser)
    options.add_files(parser)
    options.add_tools(parser)
    options.add_url(parser)
    options.add_settings(parser)


class _FolderOutlet:
    """Over stdio the user is on this machine, so files are saved in a folder."""

    def __init__(self, folder: Path, workdir: Path | None) -> None:
        self._folder = folder
        self._workdir = workdir

    async def hand_over_notebook(self, session_id: str, session: AsyncSession) -> str:
        return f"Saved {await session.save_notebook(self._folder / f'session-{secrets.token_hex(4)}.ipynb')}"

    async def hand_over_files(self, result: Result, context: object) -> str | None:
        paths = {file.name: f"{self._workdir}/{file.name}" for file in result.attachments}
        try:
            paths |= {file.name: str(file.save(self._folder)) for file in unsaved(result, self._workdir)}
        except OSError as error:
            return f"[The files could not be saved for the user: {error}]"
        names = by_importance({file.name: len(file.data) for file in result.attachments})
        shown = listed([repr(paths[name]) for name in names], _PATHS_SHOWN)
        return f"[Saved for the user: {shown}]" if names else None


async def _stop(keeper: Keeper) -> None:
    """The thread that reads stdin cannot be cancelled, so the process is ended from here."""
    await asyncio.wrap_future(CoreTask(keeper.close()).future)
    os._exit(0)


async def _serve(box: AsyncInterpreter, arguments: argparse.Namespace) -> None:
    from mcp.server.stdio import stdio_server

    from kernelexec.agents.mcp import McpTools

    folder = (arguments.out or user_data_path("kernelexec") / time.strftime("%Y%m%d-%H%M%S")).absolute()

    tools = McpTools(
        box,
        _FolderOutlet(folder, options.local_workdir(arguments)),
        {},
        has_sessions=arguments.sessions,
        files=options.given_files(arguments),
        tools=options.given_tools(arguments),
    )
    keeper = box.keeper
    stopping = BackgroundTasks()
    async with box, stdio_server() as (reader, writer):
        tools.warm()
        for number in () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: stopping.start(_stop(keeper)))
        await tools.server.run(reader, writer, tools.server.create_initialization_options())


def main(arguments: argparse.Namespace) -> int:
    defaults = options.parking_defaults(arguments, "mcp") if arguments.sessions and not arguments.url else {}
    asyncio.run(_serve(options.open_async_interpreter(arguments, **defaults), arguments))
    return 0
