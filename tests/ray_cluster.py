"""Two real Ray nodes in a network namespace that has only loopback. Used by a test and by the benchmark."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

from loopback import bring_loopback_up

ADDRESS = "127.0.0.1:6390"


@contextlib.contextmanager
def cluster():
    """Yields a function that starts a node. The first is the head."""
    bring_loopback_up()
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_health_check_initial_delay_ms="0", RAY_health_check_period_ms="500"
    )
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    nodes = []

    def start_node(cpus=1):
        role = (
            ["--address", ADDRESS]
            if nodes
            else [
                "--head",
                "--port=6390",
                "--include-dashboard=false",
                "--disable-usage-stats",
                f"--temp-dir={folder}",
            ]
        )
        sizes = [f"--num-cpus={cpus}", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", *role, *sizes]
        nodes.append(node := subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        assert any("--block" in line for line in node.stdout), "Ray did not start"
        return node

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        try:
            yield start_node
        finally:
            for node in nodes:
                node.terminate()
            for node in nodes:
                node.wait()
