"""Each limit holds, is named, and harms nothing else. Bubblewrap is tried with and without a cgroup."""

import pytest

import kernelexec

HOG = {
    "python": "x = b'x' * 2**30",
    "r": "x <- numeric(2^27); x[] <- 1; Sys.sleep(5)",
    "bash": "python -c \"x = b'x' * 2**30; import time; time.sleep(5)\"",
}


@pytest.fixture(params=["cgroup", "watchdog"])
def limited(request, box, backend):
    if request.param == "watchdog" and backend != "bubblewrap":
        pytest.skip("an engine has only its own cgroups")
    options = {"cgroups": False} if request.param == "watchdog" else {}
    if request.param == "cgroup" and "cgroup" not in box.run("").environment["limits"]:
        pytest.skip("no cgroup can be had here")
    yield options
    assert box.run("print('next')", **options).stdout == "next\n"


def test_memory_is_limited_and_the_cell_is_told(box, limited, language):
    code = HOG[language] + ("; import time; time.sleep(5)" if language == "python" else "")
    result = box.run(code, language=language, memory="256MiB", **limited)
    assert (result.status, result.exit_code) == ("out_of_memory", 137), result.output
    assert "memory limit of 256 MiB" in result.output
    assert "memory=" in result.output


WAYS_ROUND = {
    "many processes": "for _ in range(4): os.fork()\nx = os.urandom(1) * 50 * M",
    "tmpfs files": "with open('/dev/shm/f', 'wb') as f: [f.write(bytes(M)) for _ in range(800)]",
    "memfd": "f = libc.memfd_create(b'', 0); assert f > 0, 'refused'; [os.write(f, bytes(M)) for _ in range(800)]",
    "detached SysV memory": """
libc.shmat.restype = ctypes.c_void_p
for _ in range(16):
    segment = libc.shmget(0, 50 * M, 0o1600); assert segment >= 0, 'refused'
    at = libc.shmat(segment, None, 0); ctypes.memset(at, 1, 50 * M); libc.shmdt(ctypes.c_void_p(at))""",
    "a process that hides its maps": "libc.prctl(4, 0); x = b'x' * 800 * M",
}


@pytest.mark.parametrize("way", WAYS_ROUND)
def test_the_ways_round_the_memory_limit_are_closed(box, limited, way):
    code = f"import ctypes, os, time; libc = ctypes.CDLL(None); M = 2**20; top = os.getpid()\n{WAYS_ROUND[way]}\ntime.sleep(1.5)"
    result = box.run(code, memory="256MiB", **limited)
    assert "memory limit" in result.output or (result.error and result.error.message == "refused"), result


def test_a_session_goes_on_after_running_out_of_memory(box, limited, backend):
    with box.session(memory="256MiB", files={"f": b"kept"}, **limited) as session:
        result = session.run(HOG["python"] + "; import time; time.sleep(5)")
        assert (result.status, result.state_lost) == ("out_of_memory", True)
        if backend == "gvisor":  # Its own kernel is what gets killed, and the workspace with it.
            with pytest.raises(kernelexec.ClosedError, match="new session"):
                session.run("1")
        else:
            assert session.run("print(open('f').read())").output == "kept\n"


def test_the_disk_is_limited_and_a_full_one_can_be_cleared(box):
    with box.session(disk="8MiB", language="bash") as session:
        result = session.run("head -c 20M /dev/zero > big")
        assert (result.status, "disk limit of 8 MiB" in result.output) == ("error", True)
        assert session.run("rm big; echo fine > f; cat f").output == "fine\n"


def test_the_number_of_files_is_limited(box, backend):
    if backend in ("gvisor", "podman"):
        pytest.skip("this engine's tmpfs has no limit on inodes, so only memory bounds them")
    result = box.run("for n in range(5000): open(f'/tmp/{n}', 'w').close()", max_files=200)
    assert (result.error.name, "max_files=" in result.output) == ("OSError", True)


def test_processes_are_limited(box, limited):
    code = "import subprocess\nfor n in range(100): subprocess.Popen(['sleep', '9']); print(n)"
    result = box.run(code, processes=32, **limited)
    assert 16 < len(result.stdout.split()) < 32
    assert "limit of 32 processes" in result.output


def test_open_files_are_limited(box):
    result = box.run("held = [open('/dev/null') for _ in range(400)]", open_files=300)
    assert (result.error.name, "open_files=" in result.output) == ("OSError", True)


def test_cpus_are_limited_and_thread_pools_fit(box, limited):
    code = """
import numpy, os, subprocess, threadpoolctl, time
print(os.cpu_count(), {pool['num_threads'] for pool in threadpoolctl.threadpool_info()})
started = time.monotonic()
subprocess.run('for n in 1 2 3; do timeout 1 yes >/dev/null & done; wait', shell=True)
print((os.times().children_user + os.times().children_system) / (time.monotonic() - started) < 1.3)
"""
    box.warm(code, cpus=1, **limited)
    counts, within = box.run(code, cpus=1, **limited).stdout.splitlines()
    assert counts == "1 {1}"
    assert within == "True" or box.run("").environment["runtime"] == "gvisor"  # Its clock counts throttled time.


@pytest.mark.parametrize(
    "code",
    [
        "print('No space left on device. Too many open files. fork: Resource temporarily unavailable'); 1 / 0",
        "raise OSError(24, 'Too many open files')",
        "open('/dev/full', 'wb', buffering=0).write(b'x')",
        "raise ImportError('there is no package called x')",
    ],
)
def test_a_limit_that_was_not_met_is_not_named(box, code):
    result = box.run(code)
    assert result.output == result.stdout + result.error.traceback + "\n"


def test_a_full_disk_is_named_even_if_the_cell_says_nothing(box):
    result = box.run("head -c 20M /dev/zero > big 2>/dev/null; true", language="bash", disk="8MiB")
    assert (result.status, "disk limit of 8 MiB" in result.output) == ("ok", True)


def test_a_full_disk_is_named_after_the_file_has_gone(box, backend):
    if backend == "gvisor":
        pytest.skip("gVisor does not count what a process writes")
    code = "import tempfile\nwith tempfile.TemporaryFile() as file: file.write(b'x' * 20_000_000)"
    assert "disk limit of 8 MiB" in box.run(code, disk="8MiB").output


LEAKS = {
    "python": ("held = []", "while True: held.append(open('/dev/null'))", "held.clear(); print(x)"),
    "r": (
        "held <- list()",
        "repeat held[[length(held) + 1]] <- processx::conn_create_file('/dev/null')",
        "cat(x, '\\n', sep = '')",
    ),
    "bash": ("", "while exec {fd}</dev/null; do :; done", "echo $x"),
}


@pytest.mark.semantics
def test_a_session_keeps_its_state_after_leaking_every_descriptor(box, language):
    set_up, leak, look = LEAKS[language]
    with box.session(language=language, open_files=300) as session:
        session.run(f"x=1; {set_up}")
        for _ in range(2):
            assert not session.run(leak).state_lost
        assert session.run(look).output == "1\n"


@pytest.mark.semantics
def test_an_r_cell_that_has_leaked_every_descriptor_still_shows_its_plots_and_values(box):
    set_up, leak, _ = LEAKS["r"]
    with box.session(language="r", open_files=300) as session:
        result = session.run(f"{set_up}; plot(1); try({leak}, silent = TRUE); 42L")
    assert (result.status, len(result.images)) == ("ok", 1)
    assert "[1] 42" in result.output


@pytest.mark.semantics
def test_files_leave_room_in_memory_for_the_cell_that_deletes_them(box, limited):
    with box.session(memory="400MiB", language="bash", max_attachments=0, **limited) as session:
        assert "272 MiB that its memory limit of 400 MiB leaves" in session.run("head -c 1G /dev/zero > f").output
        assert session.run("import os; os.remove('f')", language="python").status == "ok"


def test_a_language_that_cannot_start_names_the_limit_and_starts_once_there_is_room(box, limited):
    with box.session(processes=32, **limited) as session:
        session.run("import subprocess\njobs = []\nwhile True: jobs.append(subprocess.Popen(['sleep', '99']))")
        result = session.run("echo ran", language="bash")
        assert (result.status, "limit of 32 processes" in result.output) == ("error", True)
        session.run("for job in jobs: job.kill(); job.wait()")
        assert session.run("echo ran", language="bash").output == "ran\n"


@pytest.mark.semantics
def test_r_names_the_limit_on_files_if_that_keeps_it_from_starting(box):
    with box.session(max_files=100) as session:
        session.run("for n in range(999): open(f'/tmp/{n}', 'w')")
        result = session.run("cat('ran')", language="r")
        assert result.stdout == "ran" or (result.error.name, "max_files=" in result.output) == ("NotStarted", True)
