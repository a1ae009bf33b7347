"""The parts of a call that one process does for many, and the number of cores that each could keep busy."""

import time

import cells
import psutil
from report import ms
from stock import machine_seconds
from support import role_of

import kernelexec

CALLS = 120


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


def parts(report, rounds):
    me, calls = psutil.Process(), CALLS * rounds
    with kernelexec.Interpreter(workers=0) as box:
        box.warm()
        below = [[p for p in me.children(recursive=True) if role_of(p) == role] for role in ("template", "launcher")]
        whole, *shares = measured(through_map(box), calls, [[me], *below])
    rows = dict(zip(("a loop that runs calls", "a template", "a launcher"), shares, strict=True))
    table = [[name, ms(seconds), f"{1 / seconds:,.0f}", f"{whole / seconds:.0f}"] for name, seconds in rows.items()]
    report.table("Serial parts of a print", ["part", "CPU ms", "projected calls a second", "projected cores"], table)
