"""Runs many mixed calls with faults injected. Wrong results, hangs and growth must all be zero.

python benchmarks/soak.py [--calls 10000] [--runtime docker]
"""

import argparse
import asyncio
import contextlib
import gc
import os
import random
import sys
from collections import Counter

import psutil

import kernelexec

# Language, code, status and stdout. Each {n} is the call's own number, so a crossed result shows.
CELLS = [
    *[("python", "print({n})", "ok", "{n}\n")] * 10,
    *[("bash", "echo {n} > f; cat f; ls", "ok", "{n}\nf\n")] * 5,
    *[("r", "cat('{n}')", "ok", "{n}")] * 2,
    ("python", "import pandas as pd; print(pd.Series([{n}]).sum())", "ok", "{n}\n"),
    ("python", "print({n}); 1 / 0", "error", "{n}\n"),
    ("python", "import os; print({n}); os.abort()", "crashed", "{n}\n"),
    ("python", "import os; print({n}); os.kill(0, 9)", "crashed", "{n}\n"),
    (
        "python",
        "print({n}); get_ipython().kernel.iopub_socket.send(b'junk'); import time; time.sleep(9)",
        "crashed",
        "{n}\n",
    ),
    ("bash", "sleep 99 & echo {n}; yes | head -c 300000 >&2", "ok", "{n}\n"),
]
RARE = [
    ("python", "print({n}); import time; time.sleep(99)", "timeout", "{n}\n"),
    ("python", "print({n}); x = b'x' * 2**30; import time; time.sleep(9)", "out_of_memory", "{n}\n"),
]
HANG_SECONDS = 120
# Python's allocator keeps some freed memory, by an amount that does not depend on the number of calls.
MEMORY_NOISE = 8 * 2**20


def mounts_of(process):
    return os.readlink(f"/proc/{process.pid}/ns/mnt")


def kill_a_template(rng):
    """Only the template itself: the calls in flight are its children, and must not notice."""
    with contextlib.suppress(psutil.Error, OSError, IndexError):
        launchers = [child for outer in psutil.Process().children() for child in outer.children()]
        templates = [
            p for launcher in launchers for p in launcher.children() if "template import" in " ".join(p.cmdline())
        ]
        # The launcher also adopts the supervisors of a killed template. Those have joined their sandboxes.
        rng.choice([p for p in templates if mounts_of(p) == mounts_of(p.parent())]).kill()


async def one_call(box, number, rng, tally):
    language, code, status, stdout = rng.choice(RARE if rng.random() < 0.01 else CELLS)
    fault = rng.random()
    if fault < 0.002:
        kill_a_template(rng)
        tally["templates killed"] += 1
    call = box.run(code.replace("{n}", str(number)), language=language, timeout=2 if status == "timeout" else 60)
    try:
        result = await asyncio.wait_for(call, rng.random() / 10 if fault > 0.98 else HANG_SECONDS)
    except TimeoutError:
        tally["cancelled" if fault > 0.98 else "hangs"] += 1
        return
    except kernelexec.KernelExecError as error:
        result = error
    if isinstance(result, Exception) or (result.status, result.stdout) != (
        status,
        stdout.replace("{n}", str(number)),
    ):
        tally["wrong results"] += 1
        print(f"call {number}: {code!r} gave {result!r:.300}", file=sys.stderr)


async def at_rest(box):
    for language, code, *_ in CELLS:
        await box.warm(code, language=language)
    await asyncio.sleep(1)
    gc.collect()
    me = psutil.Process()
    return me.num_fds(), len(me.children(recursive=True)), me.memory_full_info().uss


async def soak(calls, runtime="auto"):
    rng, tally = random.Random(0), Counter({"wrong results": 0, "hangs": 0})
    async with kernelexec.AsyncInterpreter(runtime=runtime, concurrency=8, min_timeout=1, memory="512MiB") as box:

        async def batch(numbers):
            async def worker():
                for number in numbers:
                    await one_call(box, number, rng, tally)

            await asyncio.gather(*(worker() for _ in range(8)))
            return await at_rest(box)

        before = await batch(iter(range(calls // 10)))
        after = await batch(iter(range(calls // 10, calls)))
    descriptors, processes, memory = (end - start for start, end in zip(before, after, strict=True))
    print(
        f"{calls} calls, {tally.pop('cancelled', 0)} cancelled, {tally.pop('templates killed', 0)} templates killed; "
        f"host memory {memory / 2**20:+.1f} MiB"
    )
    return dict(tally) | {
        "growth in descriptors": max(0, descriptors),
        "growth in processes": max(0, processes),
        f"growth in memory, past {MEMORY_NOISE >> 20} MiB": max(0, memory - MEMORY_NOISE),
        "processes left": len(psutil.Process().children(recursive=True)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--runtime", default="auto")
    report = asyncio.run(soak(**vars(parser.parse_args())))
    for name, count in report.items():
        print(f"{name}: {count}")
    sys.exit(any(report.values()))
