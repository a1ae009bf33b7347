"""Times the peers that need no container. It runs inside the image, so they have the same programs as a cell."""

import json
import os
import subprocess
import sys
import time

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


def main(peer, language, code, rounds):
    def run(command):
        return subprocess.run(command, capture_output=True, check=True).stdout

    if peer == "bare":
        return timed(lambda: run([*BARE[language], code.strip()]), rounds)
    if peer == "self-timed":
        return [float(run([*BARE[language], code])) for _ in range(rounds)]
    if peer == "kernel":
        return timed(lambda: fresh_kernel(language, code), rounds)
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
