"""The server's other protocols. It needs the `clients` extra, and gives those clients only loopback."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import cells
import jupyter_wire
from loopback import bring_loopback_up, isolated
from report import median, ms
from stock import timed
from support import serving

import kernelexec

PLOT = "import matplotlib.pyplot as plt; plt.plot(range(50)); plt.show()"


async def graded(url, cases):
    waiting = iter(enumerate(cases))
    answers = {}

    async def client(http):
        for number, (code, stdin) in waiting:
            body = {"code": code, "stdin": stdin, "language": "python", "run_timeout": 1}
            async with http.post(f"{url}/run_code", json=body) as response:
                reply = await response.json()
            answers[number] = reply["status"] == "Success" and reply["run_result"]["stdout"]

    async with aiohttp.ClientSession(headers={"Authorization": "Bearer t"}) as http:
        await asyncio.gather(*(client(http) for _ in range(64)))
    return [answers[number] for number in range(len(cases))]


def fusion(server):
    """In quarters, taken in turns, so that both sides meet the same machine."""
    ours = theirs = 0
    with kernelexec.Interpreter() as box:
        box.warm()
        for cases in (cells.grader_cases()[start::4] for start in range(4)):
            started = time.perf_counter()
            right = [result.stdout for result in box.map(({"code": c, "stdin": i} for c, i in cases), script=True)]
            halfway = time.perf_counter()
            assert asyncio.run(graded(server.url, cases)) == right
            theirs += halfway - started
            ours += time.perf_counter() - halfway
    return [["2,000 cases from 64 clients of `/run_code`", ours, "`map`", theirs]]


def jupyter_times(url, token, rounds):
    def once():
        with jupyter_wire.kernel(url, token) as kernel:
            kernel.execute(cells.PRINT)

    times = {"a Jupyter kernel for one print": median(timed(once, rounds))}
    with jupyter_wire.kernel(url, token) as kernel:
        for name, code in (("a print", cells.PRINT), ("a million lines", cells.MILLION_LINES)):
            kernel.execute("1")
            times[f"{name} in a Jupyter kernel"] = median(timed(lambda code=code: kernel.execute(code), rounds))
    return times


def jupyter(server, rounds):
    with tempfile.TemporaryDirectory() as folder, jupyter_wire.stock_server(Path(folder)) as url:
        theirs = jupyter_times(url, "stock", rounds)
    return [
        [name, ours, "jupyter-server", theirs[name]] for name, ours in jupyter_times(server.url, "t", rounds).items()
    ]


def e2b(server, rounds):
    from e2b_code_interpreter import Sandbox

    os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY="t")

    def once(code):
        with Sandbox.create() as new:
            assert new.run_code(code).error is None

    once(PLOT)
    time.sleep(3)  # For its template.
    with Sandbox.create() as sandbox:
        works = {
            "create, print and kill": lambda: once(cells.PRINT),
            "create, plot with its chart, and kill": lambda: once(PLOT),
            "`run_code` of a print": lambda: sandbox.run_code(cells.PRINT),
            "`run_code` of a million lines": lambda: sandbox.run_code(cells.MILLION_LINES),
            "`commands.run` of `true`": lambda: sandbox.commands.run("true"),
            "`commands.run` of a million lines": lambda: sandbox.commands.run("seq 1000000"),
            "writing and reading 1 kB": lambda: sandbox.files.read(sandbox.files.write("f", bytes(1000)).path),
            "writing and reading 100 MB": lambda: sandbox.files.read(
                sandbox.files.write("f", bytes(10**8)).path, "bytes"
            ),
        }
        return [[name, ms(median(timed(work, rounds)))] for name, work in works.items()]


def with_only_loopback(rounds):
    bring_loopback_up()
    with tempfile.TemporaryDirectory() as state, serving("--state-dir", state, token="t") as server:
        print(json.dumps([fusion(server) + jupyter(server, rounds), e2b(server, rounds)]))


def protocols(report, rounds):
    code = f"import sys; sys.path[:0] = {sys.path!r}; import protocols; protocols.with_only_loopback({rounds})"
    done = subprocess.run(isolated(sys.executable, "-c", code), stdout=subprocess.PIPE, text=True, check=True)
    comparisons, of_e2b = json.loads(done.stdout.splitlines()[-1])
    for comparison in comparisons:
        report.compare(*comparison)
    report.table("E2B's Python SDK", ["what", "p50 ms"], of_e2b)
