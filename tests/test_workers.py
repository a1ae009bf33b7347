"""Calls that other processes run for a large machine are like any others."""

import asyncio
import enum
import logging
import os
import subprocess
import sys

import psutil
import pytest
from support import eventually, processes_with

import kernelexec
from kernelexec.sandbox.limits.ledger import Ledger


def workers_of(pid=None):
    return [child for child in psutil.Process(pid).children() if "local.worker" in " ".join(child.cmdline())]


def owner_of(marker):
    """The worker beneath which a cell's program runs."""
    (process,) = (found for found in psutil.process_iter(["cmdline"]) if found.info["cmdline"] == ["sleep", marker])
    (owner,) = set(process.parents()) & set(workers_of())
    return owner


@pytest.fixture(scope="module")
def with_two_workers():
    with kernelexec.Interpreter(workers=2, min_timeout=0.1) as box:
        yield box


@pytest.fixture
def wide(with_two_workers):
    with_two_workers.warm()  # An earlier test may have killed one.
    return with_two_workers


def test_calls_are_shared_out_and_each_gets_its_own_result(wide):
    cells = [{"code": f"echo {n}; grep /opt/packages /proc/self/mountinfo >&2", "language": "bash"} for n in range(24)]
    results = list(wide.map(cells))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(24)]
    assert len({result.stderr.partition("shelves-")[2].partition("/")[0] for result in results}) == 2


def test_files_streams_tools_and_notebooks_work(wide, tmp_path):
    (tmp_path / "in").write_bytes(os.urandom(3_000_000))
    heard = []
    code = "import shutil; shutil.copy('in', 'out'); print(where()); 1 / 0"
    result = wide.run(code, files=[tmp_path / "in"], tools={"where": os.getpid}, on_output=heard.append)
    assert (heard[0], result.error.name) == (f"{os.getpid()}\n", "ZeroDivisionError")
    assert result.attachments[0].data == (tmp_path / "in").read_bytes()
    assert (result.tool_calls[0].result, result.image_record["name"]) == (os.getpid(), "standard")
    assert wide.run("import time; time.sleep(9)", timeout=0.2).status == "timeout"
    with pytest.raises(kernelexec.InputError, match="has no R"):
        wide.run("1", language="r", image="slim")


def test_cancelling_a_call_kills_its_cell_and_withdraws_its_tool_calls():
    async def story():
        begun, withdrawn = asyncio.Event(), asyncio.Event()

        async def wait():
            begun.set()
            try:
                await asyncio.sleep(60)
            finally:
                withdrawn.set()

        async with kernelexec.AsyncInterpreter(workers=1) as box:
            await box.warm()
            call = asyncio.create_task(box.run("sleep 71.25 & hang '{}'", language="bash", tools={"hang": wait}))
            await asyncio.wait_for(begun.wait(), 30)
            call.cancel()
            await asyncio.wait_for(withdrawn.wait(), 30)
            assert await asyncio.to_thread(eventually, lambda: not processes_with("71.25"))

    asyncio.run(story())


def test_a_worker_that_is_killed_fails_its_own_call_and_is_replaced(wide):
    def kill_its_worker(_):
        assert eventually(lambda: processes_with("72.25"))
        owner_of("72.25").kill()

    before = set(workers_of())
    with pytest.raises(kernelexec.SandboxError, match=r"A worker process failed .* may have run"):
        wide.run("echo; sleep 72.25", language="bash", on_output=kill_its_worker)
    assert [wide.run("1").output for _ in range(3)] == ["1\n"] * 3
    assert eventually(lambda: len(set(workers_of()) - before) == 1 and not processes_with("72.25"))


def test_a_worker_that_was_killed_is_replaced_at_once_by_warm(wide):
    victim = workers_of()[0]
    victim.kill()
    assert eventually(lambda: not victim.is_running())
    wide.warm()
    assert len(workers_of()) == 2


def test_an_idle_worker_that_is_killed_and_has_yet_to_die_gets_no_call(wide):
    victims = workers_of()
    for victim in victims:
        victim.kill()
    assert wide.run("print(1)").stdout == "1\n"
    assert eventually(lambda: not any(victim.is_running() for victim in victims))


def test_the_callers_own_classes_reach_a_worker_as_plain_values(wide, tmp_path):
    Word = enum.StrEnum("Word", {"BASH": "bash", "CODE": "echo $1 $A; cat bash", "TOOL": "tool"})
    data = type("Data", (bytes,), {})(b"in\n")
    options = {"language": Word.BASH, "env": {"A": Word.BASH}, "args": [Word.BASH], "files": {Word.BASH: data}}
    options["mounts"] = {"/data": type("Folder", (type(tmp_path),), {})(tmp_path)}
    options["tools"] = {Word.TOOL: os.getpid}
    tmp_path.chmod(0o755)
    assert wide.run(Word.CODE, stdin=data, **options).stdout == "bash bash\nin\n"


def test_a_workers_log_is_the_interpreters_and_nothing_is_left(caplog):
    before = set(psutil.Process().children())
    with caplog.at_level(logging.INFO, "kernelexec"), kernelexec.Interpreter(workers=1) as box:
        box.warm()
        box.run("1")
    assert "cell 1: language=python status=ok" in caplog.text
    assert set(psutil.Process().children()) <= before


def test_total_memory_holds_for_all_workers_together():
    cell = "x = b'x' * 250 * 2**20; import time; time.sleep(3)"
    with kernelexec.Interpreter(workers=2, total_memory="400MiB", memory="320MiB", concurrency=2) as box:
        box.warm()
        outputs = [result.output for result in box.map([cell] * 2)]
    assert any("The memory that all sandboxes share ran out" in output for output in outputs)


def test_on_a_large_machine_workers_start_only_under_load_and_end_with_their_host():
    code = """
import kernelexec, psutil, sys
from kernelexec.backends.local import capacity, workers
capacity.machine_cpus, workers.CALLS_A_LOOP = lambda: 8, 3
def count(): return sum("local.worker" in " ".join(child.cmdline()) for child in psutil.Process().children())
box = kernelexec.Interpreter()
box.run("")
print(count(), flush=True)
while count() < 2: box.run("").raise_for_status()
print(count(), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert [host.stdout.readline() for _ in range(2)] == [b"0\n", b"2\n"]
        started = workers_of(host.pid)
        host.kill()
    assert eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in started))


def test_what_one_process_has_admitted_counts_in_all():
    own = Ledger()
    own.reserve(5)
    own.share(workers=2)
    workers = [Ledger.joined(own.fileno(), row) for row in (1, 2)]
    workers[0].reserve(30)
    assert (own.total_with(100), workers[0].total_with(20), workers[1].reserved()) == (100, 120, 35)
    own.clear(1)
    assert (workers[1].total_with(0), workers[1].reserved()) == (100, 5)
    own.close()
