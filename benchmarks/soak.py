"""Runs many mixed calls and sessions, with faults injected and memory short.

Wrong results, hangs and growth must all be zero.

python benchmarks/soak.py [--calls 10000] [--runtime docker]
"""

import argparse
import asyncio
import contextlib
import gc
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # For its helpers.

import psutil
from support import role_of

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
    ("python", "x = b'x' * 400 * 2**20; import time; time.sleep(1); print({n})", "ok", "{n}\n"),
    ("python", "print({n}); x = b'x' * 2**30; import time; time.sleep(9)", "out_of_memory", "{n}\n"),
]
COUNTING = {
    "python": "n = globals().get('n', 0) + 1; print(file=open('f', 'a'), flush=True); print(n, len(open('f').read()))",
    "bash": "n=$((n + 1)); echo >> f; echo $n $(wc -l < f)",
}
HANG_SECONDS = 120
SHORT_OF_MEMORY = "The memory that all sandboxes share ran out"
# Python's allocator keeps some freed memory, by an amount that does not depend on the number of calls.
MEMORY_NOISE = 8 * 2**20


def kill_a_template(rng):
    """Only the template itself: the calls in flight are its children, and must not notice. Return how many."""
    templates = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):  # It has just ended.
            templates += [process] if role_of(process) == "template" else []
    with contextlib.suppress(psutil.Error, IndexError):
        rng.choice(templates).kill()
        return 1
    return 0


async def once_admitted(work, tally):
    """A refusal means that nothing ran."""
    while True:
        try:
            return await work()
        except kernelexec.CapacityError:
            tally["refused"] += 1
            await asyncio.sleep(0.1)


def judge(result, status, stdout, tally, what):
    if isinstance(result, kernelexec.Result) and SHORT_OF_MEMORY in result.output and stdout.startswith(result.stdout):
        tally["stopped for memory"] += 1
    elif isinstance(result, Exception) or (result.status, result.stdout) != (status, stdout):
        tally["wrong results"] += 1
        print(f"{what} gave {result!r:.600}", file=sys.stderr)


async def one_call(box, number, rng, tally):
    language, code, status, stdout = rng.choice(RARE if rng.random() < 0.01 else CELLS)
    fault = rng.random()
    if fault < 0.002:
        tally["templates killed"] += kill_a_template(rng)
    options = {"language": language, "timeout": 2 if status == "timeout" else 60}
    call = once_admitted(lambda: box.run(code.replace("{n}", str(number)), **options), tally)
    try:
        result = await asyncio.wait_for(call, rng.random() / 10 if fault > 0.98 else HANG_SECONDS)
    except TimeoutError:
        tally["cancelled" if fault > 0.98 else "hangs"] += 1
        return
    except kernelexec.KernelExecError as error:
        result = error
    judge(result, status, stdout.replace("{n}", str(number)), tally, f"call {number}: {code!r}")


class Chat:
    """A session that counts its cells, in a variable and in a file. It is often parked, and now and then forked."""

    def __init__(self, box, language):
        self.box, self.language = box, language
        self.session, self.count = None, 0

    async def step(self, rng, tally):
        if self.session is None:
            self.session, self.count = self.box.session(language=self.language), 0
        elif rng.random() < 0.1:
            parent = self.session
            (self.session,) = await once_admitted(parent.fork, tally)
            await parent.close()
        self.count += 1
        result = await once_admitted(lambda: self.session.run(COUNTING[self.language]), tally)
        judge(result, "ok", f"{self.count} {self.count}\n", tally, f"cell {self.count} of a session")
        tally["cells of sessions"] += 1
        if result.status != "ok" or result.state_lost or self.count == 30:
            await self.close()

    async def close(self):
        if self.session:
            await self.session.close()
        self.session = None


async def one_step(chat, rng, tally):
    try:
        await asyncio.wait_for(chat.step(rng, tally), HANG_SECONDS)
    except TimeoutError:
        tally["hangs"] += 1
    except kernelexec.KernelExecError as error:
        judge(error, "ok", "", tally, "a session")
        await chat.close()


async def at_rest(box):
    await asyncio.sleep(1)  # No spare is made while memory is short.
    for language, code in [*(cell[:2] for cell in CELLS), ("python", "pandas")]:
        await box.warm(code, language=language)
    await asyncio.sleep(1)
    gc.collect()
    me = psutil.Process()
    return me.num_fds(), len(me.children(recursive=True)), me.memory_full_info().uss


async def soak(calls, runtime, total_memory):
    rng, tally = random.Random(0), Counter({"wrong results": 0, "hangs": 0})
    limits = {"workers": 0, "concurrency": 8, "min_timeout": 1, "memory": "512MiB", "total_memory": total_memory}
    state = tempfile.TemporaryDirectory()
    async with kernelexec.AsyncInterpreter(runtime=runtime, state_dir=state.name, idle_timeout=1, **limits) as box:

        async def batch(numbers):
            async def worker(language):
                chat = Chat(box, language)
                for number in numbers:
                    if number and number % 5000 == 0:
                        print(f"{number:,} calls so far", file=sys.stderr)
                    await one_call(box, number, rng, tally)
                    if rng.random() < 0.03:
                        await one_step(chat, rng, tally)
                await chat.close()

            await asyncio.gather(*map(worker, [*COUNTING] * 4))
            tally["sessions left"] += len(await box.sessions())
            return await at_rest(box)

        before = await batch(iter(range(calls // 10)))
        after = await batch(iter(range(calls // 10, calls)))
    descriptors, processes, memory = (end - start for start, end in zip(before, after, strict=True))
    state.cleanup()
    events = ("cells of sessions", "cancelled", "templates killed", "refused", "stopped for memory")
    counts = ", ".join(f"{tally.pop(event, 0)} {event}" for event in events)
    print(f"{calls} calls, {counts}; host memory {memory / 2**20:+.1f} MiB")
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
    parser.add_argument("--total-memory", default="1200MiB", help="two or three large cells at once use this up")
    report = asyncio.run(soak(**vars(parser.parse_args())))
    for name, count in report.items():
        print(f"{name}: {count}")
    sys.exit(any(report.values()))
