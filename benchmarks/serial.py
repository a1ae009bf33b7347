"""The parts of a call that one process does for many, and the number of cores that each could keep busy."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import cells
import psutil
from loopback import isolated
from ray_cluster import ADDRESS, cluster
from report import ms
from stock import machine_seconds
from support import role_of, serving

import kernelexec

CALLS = 120
CONCURRENCY = 64


def seconds_of(processes):
    """Of all their threads, to the nanosecond."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def measured(work, calls, parts):
    """The CPU for a call: the machine's, and that of each part."""
    work(20)
    before = [machine_seconds(), *map(seconds_of, parts)]
    work(calls)
    after = [machine_seconds(), *map(seconds_of, parts)]
    return [(end - start) / calls for start, end in zip(before, after, strict=True)]


def through_map(box):
    return lambda calls: [result.raise_for_status() for result in box.map([cells.PRINT] * calls)]


def from_many_clients(url):
    async def clients(calls):
        async with kernelexec.connect_async(url, token="t") as box:
            async for result in box.map([cells.PRINT] * calls):
                result.raise_for_status()

    return lambda calls: asyncio.run(clients(calls))


def fronts(calls):
    """The CPU of each process that hands calls on to others, and of a Ray actor."""
    with kernelexec.Interpreter(workers=1, concurrency=CONCURRENCY) as box:
        box.warm()
        _, interpreter = measured(through_map(box), calls, [[psutil.Process()]])
    with serving("--workers", "1", "--concurrency", str(CONCURRENCY), "--log-level", "warning", token="t") as server:
        with kernelexec.connect(server.url, token="t") as far:
            far.warm()
        _, serve = measured(from_many_clients(server.url), calls, [[psutil.Process(server.process.pid)]])
    code = f"import sys; sys.path[:0] = {sys.path!r}; import serial; serial.on_ray({calls})"
    done = subprocess.run(isolated(sys.executable, "-c", code), capture_output=True, text=True, check=True)
    actor, caller = json.loads(done.stdout.splitlines()[-1])
    return actor, {
        "the interpreter, with workers": interpreter,
        "`serve`, with workers": serve,
        "the caller of a Ray cluster": caller,
    }


def parts(report, rounds):
    me, calls = psutil.Process(), CALLS * rounds
    with kernelexec.Interpreter(workers=0) as box:
        box.warm()
        below = [[p for p in me.children(recursive=True) if role_of(p) == role] for role in ("template", "launcher")]
        whole, *shares = measured(through_map(box), calls, [[me], *below])
    rows = dict(zip(("a loop that runs calls", "a template", "a launcher"), shares, strict=True))
    rows["a Ray actor"], beside_cells = fronts(calls)
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).with_name("stand_in"))):
        _, flat_out = fronts(10 * calls)
    rows |= beside_cells | {f"{name}, flat out": seconds for name, seconds in flat_out.items()}
    table = [[name, ms(seconds), f"{1 / seconds:,.0f}", f"{whole / seconds:.0f}"] for name, seconds in rows.items()]
    report.table("Serial parts of a print", ["part", "CPU ms", "projected calls a second", "projected cores"], table)


def on_ray(calls):
    from kernelexec.cluster import connect

    with cluster() as start_node:
        start_node()
        with connect(ADDRESS, concurrency=CONCURRENCY) as box:
            box.warm()
            actors = [p for p in psutil.process_iter(["cmdline"]) if "ray::NodeActor" in str(p.info["cmdline"])]
            print(json.dumps(measured(through_map(box), calls, [actors, [psutil.Process()]])[1:]), flush=True)
