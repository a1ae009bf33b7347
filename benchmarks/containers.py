"""Fresh calls on each container runtime that is there."""

import cells
import peers
from calls import BARE, back_to_back, with_a_spare
from report import median, ms
from support import engine_is_there

import kernelexec

CELLS = [cell for cell in cells.FRESH if cell[0] in ("print", "pandas", "matplotlib", "R", "ggplot2", "Bash pipeline")]


def fresh(report, rounds):
    runtimes = [name for name in ("docker", "gvisor") if engine_is_there(name)]
    rows = {name: [name] for name, _, _ in CELLS}
    for runtime in runtimes:
        for name, language, code in CELLS:
            with kernelexec.Interpreter(runtime=runtime, spares=1) as box:
                rows[name].append(ms(median(with_a_spare(box, language, code, rounds, pause=0.3))))
        with kernelexec.Interpreter(runtime=runtime) as box:
            for name, language, code in CELLS:
                times = back_to_back(box, language, code, 2 * rounds)
                rows[name].append(ms(sum(times) / len(times)))
    for name, language, code in CELLS:
        rows[name].append(ms(median(peers.stock("bare", language, code, rounds))))
    header = [f"{runtime}, {how}" for runtime in runtimes for how in ("ready", "back to back")]
    report.table("Containers, ms", ["cell", *header, BARE], rows.values())
