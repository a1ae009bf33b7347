"""SandboxFusion's API, by its wire format. tests/clients has its real client."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import httpx
import jupyter_wire
import pytest
from support import eventually, serving

from kernelexec.errors import CapacityError
from kernelexec.server.fusion.waiting_line import Ticket, WaitingLine


@pytest.fixture(scope="module")
def narrow_server():
    limits = ("--concurrency", 2, "--queue-size", 0, "--max-stream-chars", 1000, "--timeout", 5, "--memory", "512MiB")
    with serving(*limits, token="t") as running:
        yield running


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, auth=("x", server.token), timeout=120)


def run(server, code, language="python", **more):
    return post(server, "/run_code", code=code, language=language, **more).raise_for_status().json()


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "print(2 * int(open(0).read())); 'no last value'"),
        ("R", "writeLines(format(2 * scan(file('stdin'), quiet = TRUE)))"),
        ("bash", "read n; echo $((2 * n))"),
    ],
)
def test_a_program_reads_its_input_and_gives_only_its_output(server, language, code):
    reply = run(server, code, language, stdin="21", memory_limit_MB=1024, files={}, fetch_files=[])
    assert reply["run_result"].pop("execution_time") > 0
    ran = {"status": "Finished", "return_code": 0, "stdout": "42\n", "stderr": ""}
    rest = {"message": "", "compile_result": None, "executor_pod_name": None, "files": {}}
    assert reply == {"status": "Success", "run_result": ran, **rest}


@pytest.mark.parametrize(
    ("code", "options", "status", "return_code", "words"),
    [
        ("assert False", {}, "Finished", 1, "AssertionError"),
        ("int a = 1", {}, "Finished", 1, "SyntaxError: invalid syntax"),
        ("import missing", {}, "Finished", 1, "ModuleNotFoundError"),
        ("raise SystemExit(3)", {}, "Finished", 3, ""),
        ("import time; time.sleep(5)", {"run_timeout": 0.1}, "TimeLimitExceeded", None, ""),
        ("while True: pass", {"run_timeout": 0.2}, "TimeLimitExceeded", None, ""),
        ("x = b'x' * 2**29", {"memory_limit_MB": 128}, "Finished", 137, ""),
    ],
)
def test_a_wrong_program_fails(server, code, options, status, return_code, words):
    reply = run(server, code, **options)
    ran = reply["run_result"]
    assert (reply["status"], ran["status"], ran["return_code"], ran["stdout"]) == ("Failed", status, return_code, "")
    assert words in ran["stderr"]


@pytest.mark.parametrize("fetch_files", [[], ["/tmp/out"]])
def test_a_program_has_all_its_output_from_before_its_timeout_and_none_from_after(server, fetch_files):
    code = "import time\nfor n in range(5000): print(n)\ntry: time.sleep(9)\nexcept BaseException: print('late')"
    ran = run(server, code, run_timeout=1, fetch_files=fetch_files)["run_result"]
    assert (ran["status"], ran["stderr"]) == ("TimeLimitExceeded", "")
    assert ran["stdout"].split() == [str(n) for n in range(5000)]


def test_files_go_in_and_come_back_by_any_path(server):
    files = {"a/b": encoded(b"\xff1"), "/tmp/c": encoded(b"2"), "skipped": None}
    reply = run(
        server, "cat a/b /tmp/c > /tmp/out", "bash", files=files, fetch_files=["/tmp/out", "./a/b", "missing", "a"]
    )
    assert reply["files"] == {"/tmp/out": encoded(b"\xff12"), "./a/b": encoded(b"\xff1")}
    assert "read-only" in run(server, "", files={"/usr/x": ""})["message"]
    assert "not base64" in run(server, "", files={"x": "!"})["message"]


def test_pytest_runs_the_codes_tests(server):
    code = "def test_right(): assert 1\ndef test_wrong(): assert 0"
    failed = run(server, code, "pytest", run_timeout=60)
    assert (failed["status"], "1 failed, 1 passed" in failed["run_result"]["stdout"]) == ("Failed", True)
    assert run(server, code, "pytest", args=["-k", "right"], run_timeout=60)["status"] == "Success"


def test_a_long_output_is_whole_or_the_reply_says_so(server, narrow_server):
    assert run(server, "print('x' * 5_000_000)")["run_result"]["stdout"] == "x" * 5_000_000 + "\n"
    assert run(narrow_server, "print('x' * 999)")["status"] == "Success"
    cut = run(narrow_server, "print('x' * 1000)")
    assert (cut["status"], "max_stream_chars" in cut["message"]) == ("SandboxError", True)


def test_a_ceiling_is_not_the_programs_fault(narrow_server):
    assert run(narrow_server, "1", run_timeout=100, memory_limit_MB=10_000)["status"] == "Success"
    stopped = run(narrow_server, "x = b'x' * 2**30", memory_limit_MB=10_000)
    assert (stopped["status"], "allows memory up to 512" in stopped["message"]) == ("SandboxError", True)


def test_a_full_server_makes_a_grader_wait(narrow_server):
    def verdict(number):
        return run(narrow_server, "print(2 * int(input()))", stdin=str(number), compile_timeout=100)["run_result"][
            "stdout"
        ]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(verdict, range(96))) == [f"{2 * number}\n" for number in range(96)]


@pytest.mark.alone
def test_waiting_for_a_cpu_is_not_counted_against_a_program(server):
    """Its four children, on one CPU with it, stand for other clients."""
    code = """
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for _ in range(4):
    if os.fork() == 0:
        while True: pass
while time.process_time() < 0.5: pass
"""
    reply = run(server, code, run_timeout=1.5)
    assert (reply["status"], reply["run_result"]["execution_time"] > 1.5) == ("Success", True)


def test_a_notebook_goes_on_after_an_error_and_stops_at_a_timeout(server):
    cells = [
        "a = 'x'; a",
        "assert False",
        "import matplotlib.pyplot as plt; print(a); plt.plot([1]); plt.savefig('p.png')",
    ]
    reply = post(server, "/run_jupyter", cells=cells, fetch_files=["p.png"]).json()
    first, second, third = reply["cells"]
    assert (reply["status"], reply["driver"]["return_code"], list(reply["files"])) == ("Success", 0, ["p.png"])
    assert first == {"stdout": "", "stderr": "", "display": [{"text/plain": "'x'"}], "error": []}
    assert (second["error"][0]["ename"], third["stdout"], "image/png" in third["display"][0]) == (
        "AssertionError",
        "x\n",
        True,
    )
    slow = post(server, "/run_jupyter", cells=["import time; time.sleep(9)", "1"], cell_timeout=0.3).json()
    assert (slow["status"], slow["driver"]["status"], len(slow["cells"])) == ("Failed", "TimeLimitExceeded", 1)


def test_what_is_refused_says_why(server):
    assert httpx.post(f"{server.url}/run_code", json={}, auth=("x", "wrong")).status_code == 401
    assert "language: Field required" in post(server, "/run_code", code="").json()["detail"]
    assert "does not support" in post(server, "/submit").json()["detail"]
    assert run(server, "", "cpp")["status"] == "SandboxError"


def test_a_request_that_is_sent_again_has_its_old_place():
    async def main():
        line, order = WaitingLine(), []

        async def wait(body, patience):
            async with line.turn(Ticket.of(body, patience)):
                order.append(body)

        async with line.turn(Ticket.of(b"running", 1)):
            with pytest.raises(CapacityError):
                await wait(b"first", 0.01)
            gone, *others = (asyncio.create_task(wait(body, 5)) for body in (b"gone", b"second", b"first"))
            await asyncio.sleep(0.01)
            gone.cancel()
        await asyncio.gather(*others)
        return order

    assert asyncio.run(main()) == [b"first", b"second"]


@pytest.mark.long
def test_a_pool_that_others_have_filled_gives_504_in_time():
    with serving("--concurrency", 1, token="t") as server, jupyter_wire.kernel(server.url, "t") as kernel:
        kernel.send("execute_request", code="import time; print(); time.sleep(60)")
        while kernel.receive()["msg_type"] != "stream":
            pass
        assert (
            post(server, "/run_code", code="", language="python", run_timeout=0.1, compile_timeout=0).status_code == 504
        )


def test_a_client_that_goes_leaves_no_traceback(narrow_server):
    body = {"code": "import time; time.sleep(4)", "language": "python"}
    with pytest.raises(httpx.TimeoutException):
        httpx.post(f"{narrow_server.url}/run_code", json=body, auth=("x", "t"), timeout=0.5)
    assert eventually(lambda: "status=499" in narrow_server.log.read_text())
    assert run(narrow_server, "")["status"] == "Success"
    assert "Traceback" not in narrow_server.log.read_text()
