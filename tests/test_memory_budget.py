"""All sandboxes together stay within `total_memory`, or within what the host's own cgroup leaves."""

import asyncio
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_cgroups import cgroup_of, within
from support import engine_is_there

import kernelexec
from kernelexec.common import headroom, host_memory

MIB = 2**20
# Each takes 300 MiB, a piece at a time.
TAKES = {
    "heap": "import time; held = []\nfor _ in range(30): held.append(b'x' * 10 * 2**20); time.sleep(0.005)",
    "file": "held = open('f', 'wb')\nfor _ in range(300): held.write(bytes(2**20))",
}
TRUE_CAUSE = "The memory that all sandboxes share ran out"
pytestmark = pytest.mark.alone


def fill(box, code, count=6):
    """Try to open sessions that each run `code`. Return what became of each, once all have been tried."""
    sessions, outcomes = [], []
    for _ in range(count):
        try:
            session = box.session(max_attachments=0)
            result = session.run(code)
        except kernelexec.CapacityError as error:
            outcomes.append("refused" if "total_memory" in str(error) else str(error))
            continue
        outcomes.append(
            "stopped" if (result.status, TRUE_CAUSE in result.output) == ("out_of_memory", True) else result.status
        )
        sessions.append((session, result.status))
    assert {session.run("held is not None").output for session, status in sessions if status == "ok"} == {"True\n"}, (
        outcomes
    )
    return outcomes


@pytest.mark.parametrize(
    ("way", "kind"),
    [("cgroup", "heap"), ("cgroup", "file"), ("watchdog", "heap"), ("watchdog", "file"), ("docker", "file")],
)
def test_the_cell_that_grows_past_the_total_is_the_one_to_die_and_is_told_why(box, kind, way):
    if way == "docker" and not engine_is_there(way):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    options = {"runtime": "docker"} if way == "docker" else {"runtime": "bubblewrap", "cgroups": way == "cgroup"}
    with kernelexec.Interpreter(total_memory="900MiB", spares=0, **options) as limited:
        outcomes = fill(limited, TAKES[kind])
    assert outcomes[:3] == ["ok", "ok", "stopped"] and set(outcomes[3:]) <= {"stopped", "refused"}


def test_under_pressure_spares_go_new_work_is_refused_and_a_session_can_still_clean_up(box):
    with kernelexec.Interpreter(total_memory="400MiB", language="bash", max_attachments=0) as limited:
        limited.warm()
        session = limited.session()
        assert TRUE_CAUSE in session.run("head -c 900M /dev/zero > f").output
        for refused in (lambda: limited.run("echo"), lambda: session.upload({"more": bytes(50 * 2**20)})):
            with pytest.raises(kernelexec.CapacityError, match="total_memory"):
                refused()
        assert len(limited.aio.keeper.backend._budget._accounts) == 1
        assert session.run("rm f").status == "ok"
        assert limited.run("echo again").output == "again\n"


def test_a_background_job_that_grows_is_stopped_and_an_idle_session_is_not(box):
    with kernelexec.Interpreter(total_memory="700MiB", cgroups=False, spares=0) as limited:
        large, growing = limited.session(), limited.session(language="bash")
        large.run(TAKES["heap"])
        growing.run("(while :; do head -c 4M /dev/zero >> /tmp/f; sleep 0.02; done) &")
        time.sleep(4)
        assert TRUE_CAUSE in growing.run("rm /tmp/f").output
        assert large.run("len(held)").output == "30\n"


def test_many_short_cells_cannot_creep_past_the_total(box):
    with kernelexec.Interpreter(total_memory="400MiB", cgroups=False, spares=0) as limited:
        idle, creeping = limited.session(), limited.session()
        idle.run("held = b'x' * 50 * 2**20")
        creeping.run("held = []")
        outputs = (creeping.run("held.append(b'x' * 2 * 2**20)").output for _ in range(175))
        assert any(TRUE_CAUSE in output for output in outputs)
        assert idle.run("len(held) > 0").output == "True\n"


def test_uploads_at_once_do_not_all_count_on_the_same_room(box):
    data = bytes(150 * 2**20)
    with (
        kernelexec.Interpreter(total_memory="500MiB", spares=0, language="bash") as limited,
        ThreadPoolExecutor(6) as pool,
    ):
        sessions = [limited.session(files={"f": data}) for _ in range(6)]
        failures = [opening.exception() for opening in [pool.submit(session.open) for session in sessions]]
    assert sorted(type(failure).__name__ for failure in failures) == ["CapacityError"] * 4 + ["NoneType"] * 2


def test_with_parking_idle_sessions_make_way(box, tmp_path):
    with kernelexec.Interpreter(total_memory="900MiB", state_dir=tmp_path) as limited:
        assert fill(limited, TAKES["file"], 4) == ["ok"] * 4
        for session_id in limited.sessions():
            limited.attach(session_id).close()


@pytest.mark.parametrize(("kind", "cgroups"), [("heap", "true"), ("file", "false")])
def test_by_default_the_host_survives_in_a_small_cgroup(box, kind, cgroups):
    with cgroup_of(1200 * 2**20) as folder:
        command = [*within(folder), sys.executable, __file__, kind]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"KERNELEXEC_CGROUPS": cgroups})
    assert done.returncode == 0, done.stderr


def test_copies_that_begin_together_are_not_given_the_same_room(monkeypatch):
    left = 1000 * MIB

    async def copy():
        nonlocal left
        async with headroom.copying_out(400 * MIB) as room:
            await asyncio.sleep(0.01)
            left -= min(room, 400 * MIB)
        return room >= 400 * MIB

    async def copy_four():
        return await asyncio.gather(*(copy() for _ in range(4)))

    monkeypatch.setattr(host_memory, "available_memory", lambda: left)
    assert (asyncio.run(copy_four()), left > 0) == ([True, True, False, False], True)


if __name__ == "__main__":
    with kernelexec.Interpreter(runtime="bubblewrap") as default:
        assert default.offer().settings.total_memory < 1200 * 2**20
        found = fill(default, TAKES[sys.argv[1]])
    print(json.dumps(found))
    assert found[:2] == ["ok", "ok"] and found[-1] != "ok" and set(found) <= {"ok", "stopped", "refused"}, found
