"""Times kernelexec beside its peers in one run, and prints the tables of docs/performance.md.

python benchmarks/run.py [SECTION ...] [--rounds N] [--chart FILE] [--beside CHECKOUT]
"""

import argparse
import platform
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # For its helpers that start servers and peers.

import calls
import containers
import cores
import features
import load
import protocols
import remote
import serial
import sessions
import snapshots
import width
from report import Report

from kernelexec.common.sizes import machine_cpus

SECTIONS = {
    "fresh": calls.fresh,
    "start": calls.start,
    "cpu": lambda report, rounds: load.cpu(report, rounds, arguments.beside),
    "output": load.output,
    "grader": load.grader,
    "serial": serial.parts,
    "cores": cores.simulate,
    "containers": containers.fresh,
    "sessions": sessions.round_trips,
    "files": sessions.files,
    "snapshots": snapshots.snapshots,
    "http": remote.http,
    "ray": remote.ray,
    "protocols": protocols.protocols,
    "width": width.interfaces,
    "features": features.interfaces,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
parser.add_argument("--rounds", type=int, default=7, help="for each peer; kernelexec's faster calls get more")
parser.add_argument("--chart", type=Path, help="write the chart of fresh calls here")
parser.add_argument("--beside", type=Path, help="another checkout of kernelexec, whose CPU per call is measured too")
arguments = parser.parse_args()

report = Report()
print(
    f"{machine_cpus()} CPUs, {platform.machine()}, Linux {platform.release().split('-')[0]}, "
    f"Python {platform.python_version()} on the host."
)
for name in arguments.sections or SECTIONS:
    SECTIONS[name](report, arguments.rounds)
report.table("Side by side", ["what", "ms", "beside", "its ms", "times faster"], report.comparisons)
if arguments.chart:
    report.draw(arguments.chart)
