import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

import kernelexec

SET = {"python": "x = 41", "r": "x <- 41", "bash": "x=41"}
GET = {"python": "print(x + 1)", "r": "writeLines(format(x + 1))", "bash": "echo $((x + 1))"}
SPIN = {
    "python": "print('go')\nwhile True: pass",
    "r": "cat('go\\n')\nrepeat {}",
    "bash": "echo go\nwhile :; do :; done",
}
SLEEP = {
    "python": "print('go')\nimport time; time.sleep(60)",
    "r": "cat('go\\n')\nSys.sleep(60)",
    "bash": "echo go\nsleep 60",
}
STUBBORN = {
    "python": "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass",
    "r": "suspendInterrupts(repeat {})",
    "bash": "trap '' INT; while :; do :; done",
}


@pytest.fixture
def session(box):
    with box.session() as opened:
        yield opened


def test_three_languages_share_a_workspace_and_keep_their_own_state(session):
    for language, code in SET.items():
        session.run(code, language=language).raise_for_status()
    session.run("echo 3 > n.txt", language="bash")
    assert session.run("cat(readLines('n.txt'))", language="r").stdout == "3"
    assert [session.run(code, language=language).stdout for language, code in GET.items()] == ["42\n"] * 3


def test_the_default_budget_is_90_seconds(session, box):
    assert session.offer().settings.budget(session=True) == 90
    assert box.offer().settings.budget(session=False) == 60


@pytest.mark.parametrize("cells", [SPIN, SLEEP], ids=["busy", "asleep"])
def test_a_deadline_interrupts_and_the_state_survives(session, language, cells):
    session.run(SET[language], language=language)
    result = session.run(cells[language], language=language, timeout=0.5)
    assert (result.status, result.state_lost, result.stdout, result.line) == ("timeout", False, "go\n", 2)
    assert "variables and files are kept" in result.output
    assert session.run(GET[language], language=language).output == "42\n"


def test_a_cell_that_will_not_stop_is_killed_and_the_files_stay(session, language):
    session.run("echo kept > f; sleep 99 &", language="bash")
    result = session.run(STUBBORN[language], language=language, timeout=0.5)
    assert (result.status, result.state_lost) == ("timeout", True)
    assert "processes were killed" in result.output
    after = session.run("cat f; pgrep -x sleep; true", language="bash")
    assert (after.stdout, after.state_lost) == ("kept\n", False)
    assert session.run(SET[language], language=language).status == "ok"


def test_a_crash_loses_only_that_languages_state(session):
    session.run("x=41", language="bash")
    result = session.run("x = 1; import os; os.abort()")
    assert (result.status, result.state_lost) == ("crashed", True)
    assert "Python state is lost" in result.output
    assert session.run("x").error.name == "NameError"
    assert session.run(GET["bash"], language="bash").stdout == "42\n"


def test_a_kernel_that_dies_between_cells_is_reported(session):
    session.run("import os, threading; threading.Timer(0.1, os.abort).start()")
    time.sleep(0.6)
    result = session.run("print(1)")
    assert (result.stdout, result.state_lost) == ("1\n", True)


@pytest.mark.semantics
def test_an_error_keeps_the_state(session, language):
    failing = {"python": "import sys; sys.exit(3)", "r": "stop('no')", "bash": "exit 3"}
    session.run(SET[language], language=language)
    result = session.run(failing[language], language=language)
    assert (result.status, result.state_lost) == ("error", False)
    assert session.run(GET[language], language=language).stdout == "42\n"


def test_each_result_lists_only_its_own_files(session):
    session.upload({"in.txt": b"in"})
    cells = ["open('a', 'w').write('1')", "pass", "open('a', 'w').write('2')", "open('a', 'w').write('3')"]
    assert [[a.data for a in session.run(cell).attachments] for cell in cells] == [[b"1"], [], [b"2"], [b"3"]]


def test_files_go_up_and_down_unchanged(session, tmp_path):
    data = bytes(range(256)) * 5000
    (tmp_path / "host.bin").write_bytes(data)
    session.upload({"deep/é ?#%.bin": data, "b.bin": tmp_path / "host.bin"})
    session.upload("c.txt", "text")
    assert session.list_files() == {"b.bin": len(data), "c.txt": 4, "deep/é ?#%.bin": len(data)}
    assert session.download("deep/é ?#%.bin") == session.download("/mnt/data/b.bin") == data
    assert session.run("echo more >> b.bin && touch deep/new", language="bash").status == "ok"


def test_links_are_not_followed_on_the_way_in_or_out(session):
    session.run("ln -s /etc/passwd link; ln -s /tmp folder; mkfifo fifo; truncate -s 1T sparse", language="bash")
    for name in ("link", "folder/x", "fifo", "absent"):
        with pytest.raises(kernelexec.MissingFileError):
            session.download(name)
    with pytest.raises(kernelexec.InputError, match="larger than the disk"):
        session.download("sparse")
    with pytest.raises(kernelexec.InputError, match="folder/x"):
        session.upload({"folder/x": b"1"})
    session.upload({"link": b"replaced"})
    assert session.download("link") == b"replaced"


@pytest.mark.alone
def test_interrupt_stops_the_running_cell(session, language):
    session.run(SET[language], language=language)
    running = threading.Event()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(session.run, SLEEP[language], language=language, on_output=lambda _: running.set())
        assert running.wait(30)
        session.interrupt()
        assert (pending.result().exit_code, pending.result().state_lost) == (130, False)
    session.interrupt()
    assert session.run(GET[language], language=language).stdout == "42\n"


@pytest.mark.alone
@pytest.mark.semantics
def test_an_interrupt_reaches_the_command_that_bash_was_starting(box):
    # Bash looks for no trap between expanding a command's words and starting it, and this expansion takes a while.
    slow_to_start = "printf -v wide '%15000s'; echo go; sleep 60 ${wide//[ ]/ }"
    with box.session(language="bash") as session:
        result = session.run(f"x=42; {slow_to_start}", on_output=lambda _: session.interrupt())
        assert (result.exit_code, result.state_lost) == (130, False)
        assert session.run("echo $x").stdout == "42\n"


@pytest.mark.alone
@pytest.mark.semantics
@pytest.mark.parametrize(
    "cell",
    [
        "trap 'sleep 0.2 && echo tidy' INT; sh -c 'echo go; sleep 60'",
        "python -c \"import os\ntry: print('go', flush=True); os.read(os.pipe()[0], 1)\n"
        "finally: os.system('sleep 0.2 && echo tidy')\"",
        "bash -c \"trap 'sleep 0.2 && echo tidy' INT; sh -c 'echo go; sleep 60'\"",
        "(trap 'sleep 0.2 && echo tidy' INT; sh -c 'echo go; sleep 60'; :)",
    ],
    ids=["a trap", "a program", "a script", "a subshell"],
)
def test_what_cleans_up_in_a_bash_cell_is_interrupted_only_once(box, cell):
    with box.session(language="bash") as session:
        result = session.run(cell, on_output=lambda chunk: "go" in chunk and session.interrupt())
        assert (result.stdout, result.state_lost) == ("go\ntidy\n", False)


def test_reset_forgets_variables_and_keeps_files(session):
    session.run("x = 1; open('f', 'w').close(); import subprocess; subprocess.Popen(['sleep', '99'])")
    session.reset()
    result = session.run("x")
    assert (result.error.name, result.state_lost) == ("NameError", False)
    assert session.run("ls; pgrep -x sleep", language="bash").stdout == "f\n"


def test_reset_returns_only_once_a_process_that_is_slow_to_die_has_gone(session):
    slow_to_free = (
        "import mmap, time; m = mmap.mmap(-1, 2**30); m[::4096] = b'x' * 2**18; print(flush=True); time.sleep(99)"
    )
    session.upload("large.py", slow_to_free)
    pid = session.run("read -r < <(exec python large.py); echo $!", language="bash").stdout.strip()
    session.reset()
    assert session.run(f"test -e /proc/{pid}", language="bash").exit_code == 1


def test_cells_sent_at_once_never_overlap(session):
    session.run("import time; log = []")
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(session.run, [f"log.append({n}); time.sleep(0.02); print(log[-1])" for n in range(6)]))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(6)]


def test_background_output_goes_to_the_next_cell(session):
    assert session.run("(until [ -e go ]; do sleep 0.01; done; echo late; : > done) &", language="bash").stdout == ""
    session.upload("go", "")
    assert eventually(lambda: "done" in session.list_files())
    assert session.run("print('next')").stdout == "late\nnext\n"


def test_a_closed_session_says_so(box):
    with box.session() as session:
        pass
    with pytest.raises(kernelexec.ClosedError):
        session.run("1")


def test_a_cells_own_file_is_never_listed_and_only_the_latest_is_there(session):
    for language, code in SET.items():
        assert session.run(code, language=language).attachments == []
    assert session.list_files() == {}
    assert session.run('ls -A | wc -l; dirname "$0"', language="bash").stdout == "0\n/work\n"


def test_a_name_that_is_not_utf_8_can_be_listed_and_downloaded(session):
    result = session.run("printf old > $'caf\\xe9'; printf new > caf%E9", language="bash")
    assert {a.name: a.data for a in result.attachments} == {"caf%E9": b"new", "caf%E9_": b"old"}
    assert {name: session.download(name) for name in session.list_files()} == {
        "caf%E9": b"new",
        "caf%E9_": b"old",
    }


def test_a_read_only_workspace_does_not_stop_the_next_cell(session, backend):
    if backend in ("docker", "podman", "gvisor"):
        pytest.skip("a container's workspace belongs to root, so a cell cannot close it")
    session.run("chmod 555 /work", language="bash")
    assert session.run("open(__file__ + '.out', 'w')").error.name == "PermissionError"
    assert session.run("chmod 755 /work; touch a", language="bash").attachments[0].name == "a"


def test_files_go_in_and_out_while_a_cell_runs(box):
    code = "echo half > progress; until [ -e go ]; do sleep 0.05; done; cat go"
    with box.session(language="bash") as session, ThreadPoolExecutor() as pool:
        cell = pool.submit(session.run, code)
        assert eventually(lambda: session.list_files() == {"progress": 5}, 60)
        assert session.download("progress") == b"half\n"
        session.upload("go", "now")
        result = cell.result()
    assert (result.stdout, [attachment.name for attachment in result.attachments]) == ("now", ["progress"])


def test_a_kernel_started_from_the_bundle_has_ordinary_modules(box):
    code = """
import asyncio, inspect, marshal, sys
index = marshal.load(open('/opt/kernelexec/kernelexec_guest/bundle.index', 'rb'))
print('asyncio' in index, 'IPython' in index, 'def run' in inspect.getsource(asyncio.run))
print(type(asyncio.__loader__).__name__, *vars(asyncio.__loader__), asyncio.__path__ == [asyncio.__file__[:-12]])
print([finder for finder in sys.meta_path if 'bundle' in repr(finder)])
"""
    assert box.run(code).output == "True True True\nSourceFileLoader name path True\n[]\n"


def test_a_module_that_a_cell_installed_wins_over_the_bundle_in_a_new_kernel(box):
    install = 'cp -r /usr/lib/python3.??/site-packages/colorama "$(python -m site --user-site)"'
    with box.session(language="bash", env={"PYTHONHASHSEED": "1"}) as session:  # So that no kernel is a fork.
        session.run(install).raise_for_status()
        assert session.run("import colorama; print(colorama.__file__)", language="python").output.startswith("/home/")


def test_an_upload_that_fills_the_disk_names_the_first_file_left_out(box):
    with box.session(disk="2MiB", files={"large": bytes(1_750_000)}) as session:
        with pytest.raises(kernelexec.InputError, match="Cannot put 'f3'"):
            session.upload({f"f{n}": bytes(100_000) for n in range(5)})
        assert list(session.list_files()) == ["f0", "f1", "f2", "large"]


def test_a_host_file_that_has_gone_since_it_was_given_is_named(box, tmp_path):
    path = tmp_path / "gone.txt"
    path.touch()
    session = box.session(files={"a": "1", "b": path})
    path.unlink()
    with pytest.raises(kernelexec.InputError, match=r"Cannot read .*gone\.txt"), session:
        session.run("1")
