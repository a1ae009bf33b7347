"""Stories on real nodes. Each runs as a program of its own, as it needs a network namespace."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest
from loopback import isolated
from ray_cluster import ADDRESS, cluster
from support import eventually, processes_with, serving

import kernelexec

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare from util-linux")]


def tell(story):
    command = isolated(sys.executable, __file__, story.__name__)
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert "The story ended well." in done.stdout.splitlines(), done.stdout[-2000:] + done.stderr[-4000:]


def test_a_cluster_shares_the_work_and_outlives_a_node(box):
    tell(two_nodes)


def test_the_next_call_waits_for_an_actor_that_was_lost(box):
    tell(lost_actors)


def node_of(result):
    return result.environment["node"]


def nodes_used(box):
    return {node_of(result.raise_for_status()) for result in box.map(["import time; time.sleep(0.2)"] * 6)}


def actors():
    return [process for process in psutil.process_iter(["cmdline"]) if "ray::NodeActor" in str(process.info["cmdline"])]


def requested_cpus():
    """As the autoscaler reads them."""
    from ray.experimental.internal_kv import _internal_kv_get

    return sum(bundle["CPU"] for bundle in json.loads(_internal_kv_get(b"autoscaler_resource_request") or "[]"))


def lost_actors():
    from kernelexec.backends.nodes.member import RESTART_SECONDS
    from kernelexec.cluster import connect

    class BrokenActor:
        def __init__(self, *_):
            __import__("no_such_module")

        async def open(self, conversation): ...

    class DyingActor(BrokenActor):
        def __init__(self, *_):
            os._exit(1)

    def lose_a_call():
        with pytest.raises(kernelexec.RemoteError, match="may have run"):
            box.run("echo; sleep 60", language="bash", on_output=lambda _: kill_the_actor())

    def kill_the_actor():
        assert eventually(actors, 60)
        actors()[0].kill()

    # With so short a pause, the node is always asked while its actor is away.
    with cluster() as start_node, mock.patch("kernelexec.backends.ray.membership._WATCH_SECONDS", 0.02):
        start_node()
        with connect(ADDRESS) as box, ThreadPoolExecutor() as pool:
            lose_a_call()
            assert box.run("print(1)").output == "1\n", "a new one takes its place"

            lose_a_call()
            waiting = pool.submit(box.run, "print(2)")
            kill_the_actor()
            assert waiting.result().output == "2\n", "and again, if it dies before it is ready"
        assert eventually(lambda: not actors(), 30)

        with mock.patch("kernelexec.backends.ray.link.NodeActor", BrokenActor), connect(ADDRESS) as box:
            started = time.monotonic()
            with pytest.raises(kernelexec.RemoteError, match=r"(?s)cannot run kernelexec.*no_such_module"):
                box.run("1")
            assert time.monotonic() - started < RESTART_SECONDS, "one that cannot start is not waited for"

        with (
            mock.patch("kernelexec.backends.ray.link.NodeActor", DyingActor),
            mock.patch("kernelexec.backends.nodes.member.RESTART_SECONDS", 3),
            connect(ADDRESS) as box,
            pytest.raises(kernelexec.RemoteError, match="cannot run kernelexec"),
        ):
            box.run("1")


def two_nodes():
    from kernelexec.backends.ray.demand import Demand
    from kernelexec.cluster import connect

    with cluster() as start_node, tempfile.TemporaryDirectory() as folder:
        start_node()
        with connect(ADDRESS, concurrency=2, min_timeout=0.5, state_dir=folder) as box:
            heard = []
            result = box.run("cat f; sleep 9", language="bash", files={"f": b"in\n"}, timeout=1, on_output=heard.append)
            assert (result.status, heard[0]) == ("timeout", "in\n")
            called = box.run("print(where()); fail()", tools={"where": os.getpid, "fail": lambda: 1 / 0})
            assert (called.stdout, called.error.message) == (
                f"{os.getpid()}\n",
                "fail: ZeroDivisionError: division by zero",
            )
            with box.session(tools={"double": lambda n: 2 * n}) as parent, parent.fork()[0] as branch:
                assert branch.run("double(21)").output == "42\n"
            with pytest.raises(ZeroDivisionError):
                box.run("echo; sleep 69.25", language="bash", on_output=lambda _: 1 / 0)
            assert eventually(lambda: not processes_with("69.25"))
            with pytest.raises(kernelexec.RemoteError, match="may have run"):
                box.run("echo; sleep 60", language="bash", on_output=lambda _: actors()[0].kill())
            assert box.run("print(1)").output == "1\n", "a new actor takes its place"

            head, worker = node_of(result), start_node()
            assert eventually(lambda: len(nodes_used(box)) == 2, 90), "a node that joins is used"
            with mock.patch("kernelexec.backends.ray.membership.IDLE_SECONDS", 0):
                assert eventually(lambda: len(actors()) == 1, 30), "an idle node is let go"
            assert eventually(lambda: len(nodes_used(box)) == 2, 90), "and is taken on again under load"
            sessions = {node_of(session.run("x = 7")): session for session in (box.session(), box.session())}
            kept, (lost,) = sessions.pop(head), sessions.values()
            assert kept.run("import sys; input(), sys.argv[1]", stdin="a", args=["b"]).output == "('a', 'b')\n"
            assert kept.notebook()["metadata"]["kernelexec"]["image_record"]["name"] == "standard"
            assert kept.install() == {"packages": [], "r_packages": []}
            kept.upload({"a": b"1"})
            assert kept.run("echo 'echo ran' > p; chmod +x p", language="bash").attachments[0].executable
            assert (kept.download("a"), {node_of(lost.run("x")) for _ in range(4)} & {head}) == (b"1", set())

            kept.run("large = bytes(20_000_000); numbers = (n for n in [1])")
            with box.resume(kept.save(f"{folder}/snapshot")) as resumed, resumed.fork()[0] as branch:
                assert (branch.run("print(x, len(large))").stdout, branch.lost[0].name) == ("7 20000000\n", "numbers")

            with connect(ADDRESS, state_dir=folder) as other:  # It takes the session over, and parks it as it closes.
                parked = other.attach(lost.id)
                assert parked.run("x += 1; x").output == "8\n"
            assert node_of(lost.run("x += 1")) != head
            never_parked = next(session for session in iter(box.session, None) if node_of(session.run("")) != head)

            with ThreadPoolExecutor() as pool:
                calls = [pool.submit(box.run, "import time; time.sleep(4)") for _ in range(2)]
                time.sleep(1)
                for process in [
                    psutil.Process(worker.pid),
                    *psutil.Process(worker.pid).children(recursive=True),
                ]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                assert {type(call.exception()) for call in calls} == {type(None), kernelexec.RemoteError}
            with pytest.raises(kernelexec.ClosedError, match="session is lost"):
                never_parked.run("x")
            assert eventually(lambda: nodes_used(box) == {head})
            with contextlib.suppress(kernelexec.ClosedError):  # Ray may not yet have told of the node's end.
                lost.list_files()
            revived = lost.run("print(x)")
            assert (revived.stdout, revived.state_lost, node_of(revived)) == ("8\n", True, head)
            assert kept.run("x").output == "7\n"

        with connect(ADDRESS, workers=2, concurrency=4) as box, ThreadPoolExecutor(4) as pool:
            assert eventually(lambda: box.run("") and len(actors()) == 2 and box.offer().settings.concurrency == 4, 60)
            calls = [pool.submit(box.run, "import time; time.sleep(3)") for _ in range(4)]
            assert eventually(lambda: requested_cpus() == 4), "the autoscaler is told of the load"
            other_caller = Demand()
            other_caller.announce(3)
            assert requested_cpus() == 7
            other_caller.announce(0)
            assert {call.result().status for call in calls} == {"ok"}
            assert eventually(lambda: requested_cpus() == 0)

        with (
            serving("--ray", ADDRESS, token="t") as server,
            kernelexec.connect(server.url, token="t") as remote,
        ):
            assert node_of(remote.run("1")) == head
            made = httpx.post(f"{server.url}/sandboxes", headers={"X-API-Key": "t"}, timeout=60).json()
            into = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
            httpx.post(f"{server.url}/files?path=f", content=b"on a node", headers=into, timeout=60)
            cell = httpx.post(f"{server.url}/execute", json={"code": "[open('f').read()]"}, headers=into, timeout=60)
            assert '"json":["on a node"]' in cell.text


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]]()
        print("The story ended well.")
    except Exception:  # Ray's own report would wait for the cluster, which has gone by then.
        traceback.print_exc()
