"""Each feature through each interface, at its usual size and at ten times that."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time

import cells
import peers
from mcp import Client, StdioServerParameters
from report import median, ms
from stock import timed
from support import CLI, serving

import kernelexec

FILES = "10000"  # So that every file comes back.


async def awaited(work, rounds):
    times = []
    for _ in range(rounds + 1):
        await asyncio.sleep(0.3 if times else 0)
        started = time.perf_counter()
        await work()
        times.append(time.perf_counter() - started)
        await asyncio.sleep(0 if times[1:] else 4)  # MCP has no way to wait for a template.
    return times[1:]


async def measure(server, folder, rounds):
    stdio = StdioServerParameters(
        command=sys.executable,
        args=[*CLI[1:], "mcp", "--out", folder, "--max-attachments", FILES],
        env=dict(os.environ),
    )
    rows = []
    with (
        kernelexec.Interpreter(max_attachments=FILES) as blocking,
        kernelexec.connect(server.url, token="t") as far,
    ):
        async with kernelexec.AsyncInterpreter(max_attachments=FILES) as box, Client(stdio) as mcp:

            async def row(name, language, code):
                async def over_mcp():
                    assert not (await mcp.call_tool("code_interpreter", {"code": code, "language": language})).is_error

                def through(target):
                    target.warm(code, language=language)
                    return timed(lambda: target.run(code, language=language).raise_for_status(), rounds)

                def command():
                    with tempfile.TemporaryDirectory(dir=folder) as out:
                        subprocess.run(
                            [
                                *CLI,
                                "run",
                                "-l",
                                language,
                                "-c",
                                code,
                                "--out",
                                out,
                                "--max-attachments",
                                FILES,
                            ],
                            capture_output=True,
                            check=True,
                        )

                await box.warm(code, language=language)
                times = [
                    through(blocking),
                    await awaited(lambda: box.run(code, language=language), rounds),
                    through(far),
                    await awaited(over_mcp, rounds),
                    timed(command, rounds),
                    peers.stock("bare", language, code, rounds),
                ]
                return [name, *(ms(median(seconds)) for seconds in times)]

            for scale in (1, 10):
                rows += [await row(name, *cell) for name, cell in cells.wide(scale).items()]

        long_sessions = []
        for count in (300, 3000):
            for name, target in (("blocking", blocking), ("HTTP", far)):
                with target.session() as session:
                    run = sum(timed(lambda: session.run("print('x' * 1000)"), count))
                    long_sessions.append(
                        [
                            f"{count:,} cells",
                            name,
                            ms(run),
                            ms(median(timed(lambda: session.save_notebook(f"{folder}/n.ipynb"), 1))),
                        ]
                    )
    return rows, long_sessions


def interfaces(report, rounds):
    with serving("--max-attachments", FILES, token="t") as server, tempfile.TemporaryDirectory() as folder:
        rows, long_sessions = asyncio.run(measure(server, folder, max(1, rounds // 3)))
    report.table(
        "Each interface, p50 ms",
        ["cell", "blocking", "async", "HTTP", "MCP", "CLI, from cold", "bare interpreter"],
        rows,
    )
    report.table("Long sessions, ms", ["length", "through", "all its cells", "saving its notebook"], long_sessions)
