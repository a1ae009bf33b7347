"""Features of calls and sessions through each interface that has them, at their usual size and at ten times that."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from loopback import isolated
from ray_cluster import ADDRESS, cluster
from report import median, ms
from stock import timed
from support import engine_is_there, serving

import kernelexec

FRAME = "import numpy, pandas; table = pandas.DataFrame(numpy.random.rand({rows}, 8)).assign(name='row')"


def ran(box, code, **options):
    return lambda: box.run(code, **options).raise_for_status()


def measure(box, scale, rounds):
    """Seconds, by the feature."""
    numbers = "\n".join(map(str, range(100_000 * scale)))
    files = {f"{n % 10}/{n}.csv": b"a,b\n" for n in range(100 * scale)}
    works = {
        f"a script with {100_000 * scale:,} lines in and out": ran(
            box, "import sys\nfor line in sys.stdin: print(int(line) % 7)", stdin=numbers, script=True
        ),
        f"a file of {10 * scale} MB in and out": ran(
            box, "cp in out", language="bash", files={"in": os.urandom(10**7 * scale)}
        ),
        f"{100 * scale:,} files in": ran(box, "", files=files),
        f"{100 * scale:,} displays": ran(box, f"for n in range({100 * scale}): display({{'n': n}})"),
        f"{10_000 * scale:,} lines from R": ran(box, f"for (n in 1:{10_000 * scale}) cat(n, '\\n')", language="r"),
        f"{300 * scale:,} statements of R": ran(box, "x <- 1\n" * 300 * scale, language="r"),
        f"{10_000 * scale:,} lines on stderr": ran(
            box, f"import sys\nfor n in range({10_000 * scale}): print(n, file=sys.stderr)"
        ),
    }
    times = {name: median(timed(work, rounds)) for name, work in works.items()}
    with box.session() as session, tempfile.TemporaryDirectory() as folder:
        session.run(FRAME.format(rows=100_000 * scale)).raise_for_status()
        snapshot = Path(folder, "snapshot")

        def use(other):
            with other:
                other.run("table.shape").raise_for_status()

        frame = f"a frame of {100_000 * scale:,} rows"
        times[f"saving {frame}"] = median(timed(lambda: session.save(snapshot), rounds))
        times[f"resuming {frame}"] = median(timed(lambda: use(box.resume(snapshot)), rounds))
        times[f"forking {frame}"] = median(timed(lambda: use(session.fork()[0]), rounds))
        times[f"{len(files):,} files into a session"] = median(timed(lambda: session.upload(files), rounds))
    return times


def measure_both_sizes(box, rounds):
    with box:
        box.warm("pandas")
        return measure(box, 1, rounds) | measure(box, 10, rounds)


def on_ray(rounds):
    from kernelexec.cluster import connect

    with cluster() as start_node:
        start_node()
        print(json.dumps(measure_both_sizes(connect(ADDRESS), rounds)), flush=True)


def in_a_workdir(report, rounds):
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            for number in range(count):
                Path(folder, str(number % 100)).mkdir(exist_ok=True)
                Path(folder, str(number % 100), str(number)).touch()
            scan = timed(lambda: subprocess.run(["find", folder, "-newer", folder], capture_output=True), rounds)
            with kernelexec.Interpreter(workdir=folder) as box, box.session() as session:
                cell = timed(ran(session, "1"), rounds)
        report.compare(f"a cell in a workdir of {count:,} files", median(cell), "`find -newer`", median(scan))


def interfaces(report, rounds):
    rounds = max(1, rounds // 3)
    columns = {"library": measure_both_sizes(kernelexec.Interpreter(), rounds)}
    columns["a worker"] = measure_both_sizes(kernelexec.Interpreter(workers=1), rounds)
    with serving(token="t") as server:
        columns["HTTP"] = measure_both_sizes(kernelexec.connect(server.url, token="t"), rounds)
    code = f"import sys; sys.path[:0] = {sys.path!r}; import features; features.on_ray({rounds})"
    done = subprocess.run(isolated(sys.executable, "-c", code), capture_output=True, text=True, check=True)
    columns["Ray"] = json.loads(done.stdout.splitlines()[-1])
    if engine_is_there("docker"):
        columns["Docker"] = measure_both_sizes(kernelexec.Interpreter(runtime="docker"), rounds)
    rows = [[name, *(ms(column[name]) for column in columns.values())] for name in columns["library"]]
    report.table("Features, ms", ["what", *columns], rows)
    in_a_workdir(report, rounds)
