"""The pool, the two interfaces, and what a call costs the host."""

import asyncio
import os
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import engine_is_there, eventually, processes_with, role_of

import kernelexec


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True)


def test_the_module_function_takes_any_setting():
    result = kernelexec.run(
        "cat in.txt", language="bash", files={"in.txt": b"42"}, memory="512MiB", max_timeout=900, timeout=900
    )
    assert result.stdout == "42"


def test_the_blocking_api_works_inside_a_running_loop(box):
    async def main():
        return box.run("print(1)").stdout

    assert asyncio.run(main()) == "1\n"


def test_the_async_api_outlives_a_loop_and_keeps_cells_in_order():
    box, loops = kernelexec.AsyncInterpreter(), []

    async def note():
        loops.append(asyncio.get_running_loop())

    async def first():
        await box.run("await note()", tools=[note])
        assert loops == [asyncio.get_running_loop()]
        return [result.stdout async for result in box.map(["print(1)", "print(2)"])]

    async def second():
        async with box, box.session() as session:
            results = await asyncio.gather(
                session.run("log = []"), *(session.run(f"log.append({n}); log") for n in range(9))
            )
            return results[-1].output

    assert (asyncio.run(first()), asyncio.run(second())) == (["1\n", "2\n"], f"{list(range(9))}\n")
    with pytest.raises(kernelexec.ClosedError):
        asyncio.run(box.run("1"))


def test_many_threads_each_get_their_own_result(box):
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda n: box.run(f"print({n})").stdout, range(60))) == [f"{n}\n" for n in range(60)]


def test_a_full_pool_and_queue_give_a_capacity_error():
    async def main():
        async with (
            kernelexec.AsyncInterpreter(concurrency=1, queue_size=2, max_sessions=1) as box,
            box.session(),
        ):
            with pytest.raises(kernelexec.CapacityError, match="max_sessions"):
                await box.session()
            return await asyncio.gather(*(box.run("print(1)") for _ in range(5)), return_exceptions=True)

    assert [type(outcome).__name__ for outcome in asyncio.run(main())] == ["Result"] * 3 + ["CapacityError"] * 2


def test_cancelling_kills_a_call_and_interrupts_a_sessions_cell():
    async def cancel(target):
        task = asyncio.create_task(target.run("x=1; sleep 61.25", language="bash"))
        while not processes_with("61.25"):
            await asyncio.sleep(0.01)
        task.cancel()
        assert await asyncio.to_thread(eventually, lambda: not processes_with("61.25"))

    async def main():
        async with kernelexec.AsyncInterpreter() as box, box.session() as session:
            await cancel(box)
            await cancel(session)
            return (await session.run("echo $x", language="bash")).stdout

    assert asyncio.run(main()) == "1\n"


@pytest.mark.alone
def test_at_the_deadline_everything_is_dead_within_250_ms(box):
    code = "setsid sleep 62.25 & trap '' INT TERM; date +%s.%N; while :; do :; done"
    pidfds = []

    def watch_processes(_):
        """While the cell runs, as a look at all of the machine's processes takes tens of milliseconds."""
        if not pidfds:
            (sleeper,) = eventually(lambda: processes_with("62.25"))
            pidfds.extend(map(os.pidfd_open, (sleeper.pid, sleeper.ppid())))

    started = float(box.run(code, language="bash", timeout=1, on_output=watch_processes).stdout)
    have_ended = [bool(select.select([pidfd], [], [], 10)[0]) for pidfd in pidfds]
    seconds = time.time() - started
    for pidfd in pidfds:
        os.close(pidfd)
    assert have_ended == [True, True]
    assert seconds < 1.25
    assert not processes_with("62.25")


@pytest.mark.alone
def test_containers_preload_soon_after_a_call_that_needed_it(monkeypatch, caplog):
    if not engine_is_there("docker"):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    monkeypatch.setattr("kernelexec.backends.local.container_spares._LULL_SECONDS", 0.5)
    caplog.set_level("DEBUG", "kernelexec")

    def preloaded():
        return [line for line in caplog.messages if line.endswith("libraries preloaded") and "with 0 " not in line]

    with kernelexec.Interpreter(runtime="docker", spares=2) as contained:
        contained.run("import pandas")
        assert eventually(lambda: len(preloaded()) == 2, 20)


def test_waiting_for_a_turn_does_not_count_against_the_deadline():
    with (
        kernelexec.Interpreter(concurrency=1, min_timeout=0.1, timeout=1.5) as box,
        ThreadPoolExecutor() as pool,
    ):
        assert {result.status for result in pool.map(box.run, ["import time; time.sleep(0.7)"] * 4)} == {"ok"}


def test_on_output_runs_on_the_callers_thread_and_hears_everything(box):
    sizes, threads = [], set()
    box.run(
        "yes | head -c 9000000",
        language="bash",
        on_output=lambda c: (sizes.append(len(c)), threads.add(threading.current_thread())),
    )
    assert (sum(sizes), threads) == (9_000_000, {threading.current_thread()})


def test_a_gigabyte_of_output_leaves_the_hosts_memory_flat():
    code = """
import kernelexec, resource
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
kernelexec.run("echo", language="bash"); before = peak()
print(kernelexec.run("yes | head -c 1G", language="bash", on_output=len).status, peak() - before)
"""
    status, growth = python(code).stdout.split()
    assert (status, int(growth) < 40) == ("ok", True), growth


def test_an_idle_spare_holds_at_most_25_mb():
    before = set(psutil.Process().children())
    with kernelexec.Interpreter(spares=1) as box:
        box.warm("import pandas")
        tree = [child for top in set(psutil.Process().children()) - before for child in top.children(recursive=True)]
        spare = [process for process in tree if role_of(process) in ("pid 1", "kernel")]
        assert len(spare) == 2
        assert sum(process.memory_full_info().uss for process in set(spare)) < 25e6


def test_importing_the_package_loads_nothing_heavy():
    loaded = python("import sys, kernelexec; print(*sys.modules)").stdout.split()
    assert not {"pydantic", "asyncio", "zmq", "rattler"} & set(loaded)


def test_the_client_imports_without_anything_of_linux():
    code = """
import os, sys, asyncio, aiohttp, subprocess, zoneinfo
for name in ("sched_getaffinity", "register_at_fork", "fork"): delattr(os, name)
sys.modules.update(fcntl=None, resource=None, rattler=None)
sys.platform = "darwin"
import kernelexec, kernelexec.agents, kernelexec.cli.run
kernelexec.connect("http://localhost:1", token="t")
try: kernelexec.run("1")
except kernelexec.SandboxError as error: print(error)
"""
    assert "kernelexec.connect(url)" in python(code).stdout


def test_a_template_never_sees_a_users_code_or_variables(box):
    secret = "s3cr3t" + "-of-an-earlier-call"
    box.run(f"x = {secret!r}", env={"TOKEN": secret}, files={secret: secret})
    search = """
import re
memory, found = open('/proc/self/mem', 'rb', 0), 0
for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open('/proc/self/maps').read()):
    memory.seek(int(start, 16))
    found += len(re.findall(rb's3cr3[t]-of', memory.read(min(int(end, 16) - int(start, 16), 2**26))))
print(found)
"""
    assert [box.run(search).stdout for _ in range(3)] == ["0\n"] * 3


def test_a_cell_that_a_reset_ends_tells_of_the_lost_state(box):
    with box.session() as session:
        result = session.run(
            "print('go'); import time; time.sleep(60)",
            on_output=lambda text: text == "go\n" and session.reset(),
        )
        assert (result.state_lost, session.run("1").output) == (True, "1\n")


def test_a_folder_may_have_links_inside_itself_and_no_others(box, tmp_path):
    (folder := tmp_path / "data/v2").mkdir(parents=True)
    (folder / "a.csv").write_text("1")
    for name, target in {"latest": "v2", "b.csv": folder / "a.csv", "v2/up": ".."}.items():
        (folder.parent / name).symlink_to(target)
    with box.session(files=[folder.parent]) as session:
        assert session.list_files() == {"data/b.csv": 1, "data/latest/a.csv": 1, "data/v2/a.csv": 1}
    (folder / "out").symlink_to(tmp_path)
    with pytest.raises(kernelexec.InputError, match="leads out of"):
        box.run("", files=[folder.parent])
