"""What a call costs the machine, which is what counts under load."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cells
import peers
from calls import BARE, with_a_spare
from report import median, ms

import kernelexec

CPU_CELLS = [cell for cell in cells.FRESH if cell[0] in ("print", "pandas", "R", "Bash pipeline")]
MUCH_OUTPUT = {
    "500,000 printed lines": "for n in range(500_000): print(n)",
    "10 MB in five writes": "import sys\nfor _ in range(5): sys.stdout.write(('x' * 99 + '\\n') * 20_000)",
    "10,000 files written": "for n in range(10_000): open(f'{n}.txt', 'w').write('x')",
}
OTHER_CHECKOUT = """
import json, sys
sys.path.append(sys.argv[1])
import kernelexec, stock
language, code = sys.argv[2:]
with kernelexec.Interpreter(runtime="bubblewrap") as box:
    box.warm(code, language=language)
    print(json.dumps(stock.cpu_per_call(lambda: box.run(code, language=language).raise_for_status(), 2)))
"""


def cpu_of(checkout, language, code):
    """In a process of its own, so that it is that checkout's kernelexec, and the host does nothing else."""
    command = [sys.executable, "-c", OTHER_CHECKOUT, Path(__file__).parent, language, code]
    return json.loads(subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, check=True).stdout)


def cpu(report, rounds, beside):
    """The peers take turns, so that all meet the same machine."""
    checkout = Path(kernelexec.__file__).parent.parent
    rows = []
    for name, language, code in CPU_CELLS:
        turns = [
            [
                *cpu_of(checkout, language, code),
                peers.stock("bare CPU", language, code, 1)[0],
                peers.sandlock("sandlock CPU", language, code, 1)[0],
                *(cpu_of(beside, language, code)[:1] if beside else ()),
            ]
            for _ in range(max(1, rounds - 2))
        ]
        rows.append([name, *(ms(median(column)) for column in zip(*turns, strict=True))])
    header = ["cell", "kernelexec", "of that, its host", BARE, "sandlock", *([beside.name] if beside else ())]
    report.table("The whole machine's CPU for a call, ms", header, rows)


def output(report, rounds):
    """The script writes to memory too, and to a pipe. The two take turns, so that both meet the same machine."""
    with kernelexec.Interpreter(runtime="bubblewrap") as box:
        for name, code in MUCH_OUTPUT.items():
            script = f"import os; os.chdir('/tmp'); os.makedirs(str(os.getpid())); os.chdir(str(os.getpid()))\n{code}"
            ours, theirs = [], []
            for _ in range(rounds):
                ours += with_a_spare(box, "python", code, 1)
                theirs += peers.stock("bare", "python", script, 1)
            report.compare(name, median(ours), BARE, median(theirs))


def grader(report, rounds):
    cases = cells.grader_cases()
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(cases, file)
        file.flush()
        right, theirs = peers.stock("grader", "python", "/run/cases.json", 1, {"/run/cases.json": Path(file.name)})
    with kernelexec.Interpreter(runtime="bubblewrap") as box:
        box.warm()
        started = time.perf_counter()
        answers = [result.stdout for result in box.map(({"code": c, "stdin": i} for c, i in cases), script=True)]
        ours = time.perf_counter() - started
    assert answers == right
    report.compare("a grader's 2,000 cases", ours, "a pool of bare interpreters", theirs)
