"""Forks, snapshots and parked sessions."""

import functools
import itertools
import secrets
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cells
import psutil
from calls import back_to_back, memory_of_children
from report import median, ms
from support import eventually, serving

import kernelexec

FRAME = "import numpy as np, pandas as pd; table = pd.DataFrame(np.random.rand({megabytes} * 12_500, 10))"
STATES = {
    "a data frame": ("python", FRAME),
    "Python's own objects": ("python", "rows = [dict(n=n, text=f'{{n:080}}') for n in range({megabytes} * 10_000)]"),
    "a data frame of R": ("r", "table <- as.data.frame(matrix(runif({megabytes} * 125000), ncol = 10))"),
    "files of 10 kB": ("bash", "head -c {megabytes}MB /dev/urandom | split -b 10kB -a 5"),
}
PARKED = 10_000
SETTLING_SECONDS = 0.5


def seconds_of(work):
    started = time.perf_counter()
    value = work()
    return time.perf_counter() - started, value


def fresh_call(box, rounds):
    box.warm(cells.PANDAS)
    return median(back_to_back(box, "python", cells.PANDAS, 6 * rounds))


def eight_branches(session):
    branches = session.fork(8)
    for branch in branches:
        branch.run("table[0].sum()").raise_for_status()
    return branches


def branching(report, rounds):
    with kernelexec.Interpreter(runtime="bubblewrap") as box, box.session() as session:
        session.run(FRAME.format(megabytes=100))
        times = []
        for _ in range(rounds):
            time.sleep(SETTLING_SECONDS)
            before = memory_of_children()
            seconds, branches = seconds_of(lambda: eight_branches(session))
            times.append(seconds)
            for branch in branches:
                branch.run("table.to_numpy().sum()").raise_for_status()
            growth = memory_of_children() - before
            for branch in branches:
                branch.close()
        report.compare(
            "8 branches of a 100 MB frame, a cell each", median(times), "20 pandas calls", 20 * fresh_call(box, rounds)
        )
    report.table("Branches", ["what", "MB"], [["8 that have each read all of a 100 MB frame", f"{growth / 1e6:.0f}"]])


def waking(report, rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        kernelexec.Interpreter(runtime="bubblewrap", state_dir=folder, idle_timeout=0.05) as box,
        box.session() as session,
    ):
        box.warm(cells.PANDAS)
        session.run(cells.PANDAS)
        times = []
        for _ in range(3 * rounds):
            assert eventually(lambda: box.sessions()[0].is_parked)
            time.sleep(0.1)
            times.append(seconds_of(lambda: session.run("sales.units.sum()").raise_for_status())[0])
        report.compare("a cell in a small parked session", median(times), "3 pandas calls", 3 * fresh_call(box, rounds))


def sizes(report):
    rows = []
    limits = {"memory": "8GiB", "disk": "2GiB", "max_files": 200_000}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--no-park", *flags, token="t") as server,
        kernelexec.Interpreter(runtime="bubblewrap", **limits) as box,
        kernelexec.connect(server.url, token="t") as remote,
    ):
        for (kind, (language, code)), megabytes in itertools.product(STATES.items(), (10, 100, 1000)):
            timed_on = functools.partial(
                saving_and_resuming, language, code.format(megabytes=megabytes), Path(folder, "s")
            )
            rows.append([f"{kind}, {megabytes:,} MB", *map(ms, timed_on(box)), *map(ms, timed_on(remote)[:2])])
    report.table("Snapshots, in ms", ["state", "save", "resume", "fork", "save over HTTP", "resume over HTTP"], rows)


def saving_and_resuming(language, code, path, box):
    with box.session(language=language, max_attachments=0) as session:
        session.run(code).raise_for_status()
        saving, snapshot = seconds_of(lambda: session.save(path))
        forking, (branch,) = seconds_of(session.fork)
        branch.close()
    resuming, resumed = seconds_of(lambda: box.resume(snapshot, language=language))
    with resumed:
        assert resumed.lost == []
    return saving, resuming, forking


def parked_memory(report):
    """The server parks 200 sessions itself. The rest are copies, which a new server then finds and lists."""
    with tempfile.TemporaryDirectory() as folder:
        options = ("--state-dir", folder, "--idle-timeout", 0.01, "--list-sessions")
        with serving(*options, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
            empty = psutil.Process(server.process.pid).memory_info().rss
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda _: remote.session().run("x = 1").raise_for_status(), range(200)))
        parked = list(Path(folder, "sessions").iterdir())
        for number in range(PARKED - len(parked)):
            shutil.copytree(parked[number % len(parked)], Path(folder, "sessions", secrets.token_hex(24)))
        with serving(*options, token="t") as server, kernelexec.connect(server.url, token="t") as remote:
            listed = remote.sessions()
            assert len(listed) == PARKED
            for session_id in listed:
                remote.attach(session_id, env={"KEY": "held in memory"}).interrupt()
            growth = psutil.Process(server.process.pid).memory_info().rss - empty
    report.table(
        "Parked sessions", ["what", "MB"], [[f"{PARKED:,}, each attached with a variable", f"{growth / 1e6:.0f}"]]
    )


def snapshots(report, rounds):
    branching(report, rounds)
    waking(report, rounds)
    sizes(report)
    parked_memory(report)
