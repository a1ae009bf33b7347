"""Times the peers that need no container. It runs inside the image, so they have the same programs as a cell."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from jupyter_client import KernelManager

BARE = {"python": ["python", "-c"], "r": ["Rscript", "-e"], "bash": ["bash", "-c"]}


def start(language):
    manager = KernelManager(kernel_name="ir" if language == "r" else "python3")
    manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels(stdin=False, hb=False)
    client.wait_for_ready(60)
    return manager, client


def execute(client, code):
    reply = client.execute_interactive(code, output_hook=lambda _: None, allow_stdin=False, timeout=300)
    assert reply["content"]["status"] == "ok", reply["content"]


def stop(manager, client):
    manager.shutdown_kernel(now=True)
    client.stop_channels()


def fresh_kernel(language, code):
    manager, client = start(language)
    execute(client, f"%%bash\n{code}" if language == "bash" else code)
    stop(manager, client)


def timed(work, rounds):
    work()  # Untimed, to fill the page cache.
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def machine_seconds():
    """The CPU time that the whole machine has used. A sandbox has costs that no process is charged for."""
    with open("/proc/stat") as file:
        user, nice, system, _idle, _waiting, interrupts, soft_interrupts = map(int, file.readline().split()[1:8])
    return (user + nice + system + interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK")


def cpu_per_call(work, seconds):
    """The machine's and this process's, over calls back to back for so long."""
    work()
    time.sleep(0.3)
    machine, own, started, calls = machine_seconds(), time.process_time(), time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        work()
        calls += 1
    time.sleep(0.3)  # For what is torn down in the background.
    return [(machine_seconds() - machine) / calls, (time.process_time() - own) / calls]


def under_sandlock(command):
    import sandlock

    readable = ["/usr", "/etc", "/proc", "/dev", "/opt"]
    result = sandlock.Sandbox(fs_readable=readable, fs_writable=["/tmp", "/home/user", "/dev/null"]).run(command)
    assert result.success, result.stderr


def grade(cases):
    def run(case):
        return subprocess.run([*BARE["python"], case[0]], input=case[1], capture_output=True, text=True).stdout

    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        started = time.perf_counter()
        return [list(pool.map(run, cases)), time.perf_counter() - started]


def main(peer, language, code, rounds):
    def run(command):
        return subprocess.run(command, capture_output=True, check=True).stdout

    fresh = {
        "bare": lambda: run([*BARE[language], code.strip()]),
        "sandlock": lambda: under_sandlock([*BARE[language], code.strip()]),
        "kernel": lambda: fresh_kernel(language, code),
    }
    if peer in fresh:
        return timed(fresh[peer], rounds)
    if peer.removesuffix(" CPU") in fresh:
        return cpu_per_call(fresh[peer.removesuffix(" CPU")], rounds)
    if peer == "grader":
        with open(code) as file:
            return grade(json.load(file))
    if peer == "self-timed":
        return [float(run([*BARE[language], code])) for _ in range(rounds)]
    if peer == "jupyter execute":
        return timed(lambda: run([sys.executable, "-c", "from nbclient.cli import main; main()", code]), rounds)
    manager, client = start(language)
    try:
        if peer == "memory":
            with open(f"/proc/{manager.provisioner.pid}/smaps_rollup") as file:
                return [sum(int(line.split()[1]) * 1024 for line in file if line.startswith("Private_Dirty"))]
        return timed(lambda: execute(client, code), rounds)
    finally:
        stop(manager, client)


if __name__ == "__main__":
    os.environ.pop("PYTHON_CPU_COUNT")
    print(json.dumps(main(*json.loads(sys.argv[1]))))
