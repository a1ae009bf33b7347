"""What HTTP and Ray add to a call."""

import asyncio
import json
import subprocess
import sys
import time

import cells
from calls import with_a_spare
from loopback import isolated
from ray_cluster import ADDRESS, cluster
from report import median
from support import serving

import kernelexec


def added(local, far, rounds):
    """Medians of calls taken in turns, so that both meet the same machine."""
    pairs = [[with_a_spare(box, "python", cells.PRINT, 5) for box in (local, far)] for _ in range(rounds)]
    return [median(seconds for pair in pairs for seconds in pair[side]) for side in (0, 1)]


async def rate(box, calls):
    async def client():
        for _ in range(calls):
            (await box.run(cells.PRINT)).raise_for_status()

    async with box:
        await box.warm()
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(32)))
        return 32 * calls / (time.perf_counter() - started)


def http(report, rounds):
    with serving(token="t") as server:
        with kernelexec.Interpreter() as local, kernelexec.connect(server.url, token="t") as far:
            direct, served = added(local, far, rounds)
        report.compare("print over HTTP", served, "the library", direct)
        boxes = (kernelexec.AsyncInterpreter, lambda: kernelexec.connect_async(server.url, token="t"))
        direct, served = map(
            median, zip(*([asyncio.run(rate(box(), rounds)) for box in boxes] for _ in range(3)), strict=True)
        )
    report.compare("prints over HTTP from 32 clients, each", 1 / served, "the library", 1 / direct)


def ray(report, rounds):
    code = f"import sys; sys.path[:0] = {sys.path!r}; import remote; remote.on_ray({rounds})"
    done = subprocess.run(isolated(sys.executable, "-c", code), capture_output=True, text=True, check=True)
    direct, far = json.loads(done.stdout.splitlines()[-1])
    report.compare("print over Ray", far, "the library", direct)


def on_ray(rounds):
    from kernelexec.cluster import connect

    with cluster() as start_node:
        start_node()
        with kernelexec.Interpreter() as local, connect(ADDRESS) as far:
            print(json.dumps(added(local, far, rounds)), flush=True)
