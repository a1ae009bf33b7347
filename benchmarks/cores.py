"""A machine of 64 cores, simulated in slow motion, to see how many of them one interpreter, server or caller feeds.

That process is real, and a cgroup gives it a tenth of one core. Its workers, actors and fronts are real too, and run on
the other cores. But they start no sandbox: stand_in/ has each call hold one of a worker's four imagined cores, for ten
times a print's CPU.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import cells
import psutil
from loopback import isolated
from ray_cluster import ADDRESS, cluster
from stock import cpu_per_call
from support import eventually, serving

import kernelexec
from kernelexec.common import own_cgroup

CORES, SLOWNESS = 64, 10
CONCURRENCY = 4 * CORES  # What such a machine has by default, if it has the memory.
CALLS = 4000
_PERIOD = 10_000


@contextlib.contextmanager
def slowed(pid):
    place = own_cgroup.places_of(pid)["cpu"]
    cgroup = place / f"slow-{os.urandom(4).hex()}"
    cgroup.mkdir()
    try:
        if own_cgroup.is_v2():
            (cgroup / "cpu.max").write_text(f"{_PERIOD // SLOWNESS} {_PERIOD}")
        else:
            (cgroup / "cpu.cfs_period_us").write_text(str(_PERIOD))
            (cgroup / "cpu.cfs_quota_us").write_text(str(_PERIOD // SLOWNESS))
        (cgroup / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        (place / "cgroup.procs").write_text(str(pid))
        cgroup.rmdir()


def give_own_core(pid):
    own, *others = sorted(os.sched_getaffinity(0))
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [own] if process.pid == pid else others)


def busy_cores(work, pid):
    work(CALLS)  # Meanwhile the workers and the fronts start.
    give_own_core(pid)
    with slowed(pid):
        started = time.perf_counter()
        work(CALLS)
        return CALLS / (time.perf_counter() - started) * float(os.environ["STAND_IN_SECONDS"])


def through_map(box):
    def work(calls):
        for result in box.map([cells.PRINT] * calls):
            assert result.output == "1\n"

    return work


def from_clients(url):
    async def client(http, waiting):
        for _ in waiting:
            async with http.post(url, json={"code": cells.PRINT, "language": "python"}) as response:
                assert '"1\\n"' in await response.text()

    async def clients(calls):
        waiting = iter(range(calls))
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers={"Authorization": "Bearer t"}, connector=connector) as http:
            await asyncio.gather(*(client(http, waiting) for _ in range(2 * CORES)))

    return lambda calls: asyncio.run(clients(calls))


def library():
    with kernelexec.Interpreter(concurrency=CONCURRENCY) as box:
        return busy_cores(through_map(box), os.getpid())


def server(path, *options):
    with serving("--concurrency", CONCURRENCY, *options, token="t") as running:
        return busy_cores(from_clients(running.url + path), running.process.pid)


def on_ray():
    from kernelexec.cluster import connect

    with cluster() as start_node:
        start_node(CORES)
        with connect(ADDRESS, concurrency=CONCURRENCY) as box:
            assert eventually(lambda: box.run(cells.PRINT) and box.offer().settings.concurrency == CONCURRENCY, 200)
            return busy_cores(through_map(box), os.getpid())


PARTS = {
    "the library's `map`": library,
    "`serve`, `/v1/run`": lambda: server("/v1/run"),
    "`serve`, `/run_code`": lambda: server("/run_code"),
    "`serve --fronts 0`, `/v1/run`": lambda: server("/v1/run", "--fronts", 0),
    "`map` on Ray": on_ray,
}


def print_seconds():
    with kernelexec.Interpreter(workers=0) as box:
        box.warm()
        return cpu_per_call(lambda: box.run(cells.PRINT), 3)[0]


def simulate(report, rounds):
    """Each in a process of its own. A print is measured anew for each, as this machine's speed drifts."""
    rows = []
    for name in PARTS:
        seconds = print_seconds()
        code = f"import sys; sys.path[:0] = {sys.path!r}; import cores; print(cores.PARTS[{name!r}]())"
        env = {"PYTHONPATH": str(Path(__file__).with_name("stand_in")), "STAND_IN_SECONDS": str(SLOWNESS * seconds)}
        command = [sys.executable, "-c", code]
        command = isolated(*command) if PARTS[name] is on_ray else command
        cores = float(subprocess.check_output(command, env=os.environ | env).splitlines()[-1])
        rows.append([name, f"{seconds * 1000:.1f}", f"{cores / seconds:,.0f}", f"{cores:.0f}"])
    header = ["through", "a print's CPU ms", "simulated calls a second", f"busy cores, of {CORES}"]
    report.table("A simulated large machine", header, rows)
