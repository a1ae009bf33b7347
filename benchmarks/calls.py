"""Fresh calls, and what it costs to start."""

import statistics
import subprocess
import sys
import time

import cells
import peers
import psutil
from report import median, ms, p99
from stock import timed
from support import CLI

import kernelexec

STOCK, BARE = "stock kernel", "bare interpreter"


def with_a_spare(box, language, code, rounds, pause=0.05):
    times = []
    for _ in range(rounds + 1):
        box.warm(code, language=language)
        time.sleep(pause)  # For the last sandbox to be gone.
        started = time.perf_counter()
        box.run(code, language=language).raise_for_status()
        times.append(time.perf_counter() - started)
    return times[1:]


def back_to_back(box, language, code, rounds):
    return timed(lambda: box.run(code, language=language).raise_for_status(), rounds)


def memory_of_children():
    return sum(
        child.memory_full_info().pss
        for child in psutil.Process().children(recursive=True)
        if child.status() != "zombie"
    )


def fresh(report, rounds):
    tag, found, rows = peers.docker_tag(), {}, []
    with kernelexec.Interpreter(runtime="bubblewrap") as box:
        for name, language, code in cells.FRESH:
            ready = with_a_spare(box, language, code, 3 * rounds)
            many = max(2 * rounds, min(30 * rounds, int(1 / median(ready))))
            times = found[name] = {
                "ready": ready,
                "back to back": back_to_back(box, language, code, many),
            }
            box.warm(code, language=language)
            times[BARE] = peers.stock("bare", language, code, rounds)
            times["sandlock"] = peers.sandlock("sandlock", language, code, rounds)
            times[STOCK] = peers.stock("kernel", language, code, rounds)
            times["docker run"] = tag and peers.docker_run(tag, language, code, rounds)
            times["llm-sandbox"] = tag and peers.llm_sandbox(tag, language, code, rounds)
            rows.append(
                [
                    name,
                    *(
                        f"{ms(median(t))} / {ms(p99(t))} / {1 / statistics.mean(t):.3g}" if t else ""
                        for t in times.values()
                    ),
                ]
            )
            labels = {"ready": "kernelexec, spare ready", "back to back": "kernelexec, back to back"}
            report.chart[name] = {labels.get(peer, peer): median(t) for peer, t in times.items() if t}
        report.table("Fresh calls: p50 ms / p99 ms / calls a second", ["cell", *found["print"]], rows)
        ours = median(with_a_spare(box, "bash", cells.LONG_BASH, rounds))
        report.compare("1,000 lines of Bash", ours, BARE, median(peers.stock("bare", "bash", cells.LONG_BASH, rounds)))
        pairs = [
            (float(box.run(cells.CPU_BOUND).stdout), *peers.stock("self-timed", "python", cells.CPU_BOUND, 1))
            for _ in range(rounds)
        ]
        ours, theirs = map(min, zip(*pairs, strict=True))
        report.compare("CPU-bound work, as timed by itself", ours, BARE, theirs)
        started = time.perf_counter()
        count = sum(result.status == "ok" for result in box.map([cells.PRINT] * 40 * rounds))
        report.table(
            "Throughput",
            ["what", "calls a second"],
            [["`box.map` of prints", f"{count / (time.perf_counter() - started):.0f}"]],
        )


def start(report, rounds):
    def command(*words):
        return median(timed(lambda: subprocess.run(words, capture_output=True, check=True), rounds))

    times = {
        "`python -c pass` on the host": command(sys.executable, "-c", "pass"),
        "`import kernelexec`": command(sys.executable, "-c", "import kernelexec"),
        "`kernelexec --help`": command(*CLI, "--help"),
        "a process whose one call is a print": command(
            sys.executable, "-c", "import kernelexec; kernelexec.run('print(1)')"
        ),
        "`kernelexec run -c 'print(1)'`": command(*CLI, "run", "-c", cells.PRINT),
    }
    theirs = median(peers.stock("kernel", "python", cells.PRINT, rounds))
    report.compare("`kernelexec run`, from cold", times["`kernelexec run -c 'print(1)'`"], STOCK, theirs)
    report.table("Starting", ["what", "p50 ms"], [[name, ms(seconds)] for name, seconds in times.items()])

    rows = []
    for name, language, code in (cells.FRESH[n] for n in (0, 1, 3, 4, 5, 7)):
        sizes = []
        for spares in (1, 9):
            with kernelexec.Interpreter(runtime="bubblewrap", spares=spares) as box:
                box.warm(code, language=language)
                sizes.append(memory_of_children())
        spare = (sizes[1] - sizes[0]) / 8
        rows.append([name, spare, sizes[0] - spare])
    (stock,) = peers.stock("memory", "python", "", 1)
    table = [[name, f"{spare / 1e6:.1f}", f"{template / 1e6:.0f}"] for name, spare, template in rows]
    report.table(
        "Memory, MB",
        ["kind of cell", "each idle spare", "its template"],
        [*table, ["an idle stock kernel", f"{stock / 1e6:.1f}", ""]],
    )
