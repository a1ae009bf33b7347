"""Sessions: cells, tool calls, notebooks and files."""

import os
import subprocess
import tempfile
from pathlib import Path

import cells
import nbformat
import peers
from calls import memory_of_children
from report import median
from stock import timed
from support import CLI, package_folder

import kernelexec

TOOL_LOOP = """
import time
started = time.perf_counter()
for n in range(1000):
    await same(n=n)
print((time.perf_counter() - started) / 1000)
"""


def write_notebook(path, count):
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells.notebook_cells(count)))),
        path,
    )


def round_trips(report, rounds):
    with (
        kernelexec.Interpreter(runtime="bubblewrap", max_stream_chars=10**7) as box,
        box.session(tools={"same": lambda n: n}) as session,
    ):
        box.warm("pandas")
        cell = median(timed(lambda: session.run(cells.PRINT), 50 * rounds))
        theirs = median(peers.stock("round trip", "python", cells.PRINT, 50 * rounds))
        report.compare("a session's cell", cell, "stock kernel", theirs)
        tool = median(float(session.run(TOOL_LOOP).stdout) for _ in range(rounds))
        report.compare("a tool call", tool, "a session's cell", cell)
        assert not session.run(cells.MILLION_LINES, timeout=90).stdout.count("cut")
        lines = median(timed(lambda: session.run(cells.MILLION_LINES), 3))
        theirs = median(peers.stock("round trip", "python", cells.MILLION_LINES, 3))
        report.compare("a million lines", lines, "stock kernel", theirs)

        with tempfile.TemporaryDirectory() as folder:
            for count in (30, 300):
                write_notebook(path := Path(folder, "n.ipynb"), count)
                ours = timed(lambda: subprocess.run([*CLI, "replay", path], capture_output=True, check=True), 3)
                shown = {"/run/n.ipynb": path, "/opt/packages": package_folder(box, "nbclient")}
                theirs = peers.stock(
                    "jupyter execute", "python", "/run/n.ipynb", 3, shown, {"PYTHONPATH": "/opt/packages"}
                )
                report.compare(f"replaying {count} cells", median(ours), "jupyter execute", median(theirs))

        opened = [box.session() for _ in range(200)]
        for idle in opened:
            idle.run("import pandas; x = 1").raise_for_status()
        size = memory_of_children()
        report.table("Idle sessions", ["what", "GB"], [["200 that have imported pandas", f"{size / 1e9:.2g}"]])


def files(report, rounds):
    with (
        kernelexec.Interpreter(runtime="bubblewrap") as box,
        box.session() as session,
        tempfile.TemporaryDirectory() as folder,
    ):
        (source := Path(folder, "in")).write_bytes(os.urandom(200_000_000))

        def ours():
            session.upload({"data": source})
            Path(folder, "out").write_bytes(session.download("data"))
            Path(folder, "out").unlink()

        def copies():
            subprocess.run("cp in middle; cp middle out; rm middle out", shell=True, cwd=folder, check=True)

        moved, copied = median(timed(ours, rounds)), median(timed(copies, rounds))
    report.compare("200 MB in and out", moved, "two `cp`", copied)
