"""What HTTP and Ray add to a call."""

import asyncio
import json
import subprocess
import sys
import time

import cells
from calls import with_a_spare
from ray_cluster import ADDRESS, cluster, isolated
from report import median, ms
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
        report.check("HTTP", "adds at most 3 ms", f"adds {ms(served - direct)} ms", served - direct <= 0.003)
        boxes = (kernelexec.AsyncInterpreter, lambda: kernelexec.connect_async(server.url, token="t"))
        direct, served = map(
            median, zip(*([asyncio.run(rate(box(), rounds)) for box in boxes] for _ in range(3)), strict=True)
        )
    report.check(
        "HTTP, 32 clients",
        "85% of the library's rate",
        f"{served / direct:.0%} ({served:.0f} against {direct:.0f} a second)",
        served >= 0.85 * direct,
    )


def ray(report, rounds):
    code = f"import sys; sys.path[:0] = {sys.path!r}; import remote; remote.on_ray({rounds})"
    done = subprocess.run(isolated(sys.executable, "-c", code), capture_output=True, text=True, check=True)
    direct, far = json.loads(done.stdout.splitlines()[-1])
    report.check("Ray", "adds at most 5 ms", f"adds {ms(far - direct)} ms", far - direct <= 0.005)


def on_ray(rounds):
    from kernelexec.cluster import connect

    with cluster() as start_node:
        start_node()
        with kernelexec.Interpreter() as local, connect(ADDRESS) as far:
            print(json.dumps(added(local, far, rounds)), flush=True)
