"""Saving, resuming and forking, on each runtime and through HTTP."""

import stat
import time

import pytest

import kernelexec
from kernelexec import Lost

SECRET = "a-long-secret-value"


def names(lost):
    return {(item.language, item.name) for item in lost}


def test_a_snapshot_brings_back_three_languages_their_files_and_the_notebook(box, tmp_path):
    with box.session(files={"in.txt": "given"}) as session:
        session.run("numbers = [1, 2]; same = numbers")
        session.note("Between")
        session.run("total <- 3", language="r")
        session.run("mkdir d; cd d; greet() { echo hi $1; }; echo t > /tmp/t; echo h > ~/h", language="bash")
        snapshot = session.save(tmp_path / "new" / "chat.snapshot")
    assert (snapshot.lost, snapshot.size) == ([], snapshot.path.stat().st_size)
    assert stat.S_IMODE(snapshot.path.stat().st_mode) == 0o600

    with box.resume(snapshot, files={"more.txt": "later"}) as resumed:
        first = resumed.run("same.append(3); numbers")
        assert (first.output, first.attachments, first.outputs[0]["execution_count"]) == ("[1, 2, 3]\n", [], 4)
        assert resumed.run("total", language="r").output == "[1] 3\n"
        assert (
            resumed.run("greet $PWD; cat /tmp/t ~/h ../*.txt", language="bash").output == "hi /work/d\nt\nh\ngivenlater"
        )
        assert resumed.lost == []
    cells = [cell for cell in resumed.notebook()["cells"] if "role" not in cell["metadata"].get("kernelexec", {})]
    assert [cell["source"][:7] for cell in cells[:2]] + [len(cells)] == ["numbers", "Between", 7]


def test_files_keep_their_modes_times_links_and_holes(box):
    make = r"""mkdir -p empty shut/in; echo a > shut/in/f; chmod 0 shut; echo b > run; chmod 751 run; ln run hard
        touch -d @1000000000.5 run; ln -s /nowhere dangling; mkfifo pipe; truncate -s 900M sparse; echo x >> sparse
        echo c > $'odd\xff\nname'; echo s > /dev/shm/s"""
    look = r"""stat -c '%N %A %h %s %.3Y' run hard dangling pipe sparse odd*; stat -c '%n %a' empty shut
        chmod 700 shut; cat shut/in/f odd* /dev/shm/s; tail -c2 sparse; echo more >> hard; cat run"""
    with box.session(language="bash", max_attachment_bytes=1000) as session:
        session.run(make).raise_for_status()
        (branch,) = session.fork()
        with branch:
            assert (branch.lost, branch.run(look).stdout) == ([], session.run(look).raise_for_status().stdout)


def test_branches_are_apart_and_outlive_their_parent(box):
    with box.session() as parent:
        parent.run("import numpy as np; data = np.zeros(10**6); open('f', 'w').write('0')")
        left, right = parent.fork(2)
        left.run("data[0] = 1; open('f', 'w').write('1')")
        assert parent.run("print(data[0], open('f').read())").output == "0.0 0\n"
    with left, right:
        assert left.id != right.id
        assert right.run("print(data[0], open('f').read())").output == "0.0 0\n"
        assert left.run("print(data[0], open('f').read())").output == "1.0 1\n"
        assert left.run("find /opt/packages -type f | wc -l", language="bash").output == "0\n"


def test_what_is_lost_is_named_once_to_the_model_and_costs_nothing_else(box):
    code = """import socket, subprocess
numbers = (n for n in range(3)); holder = [numbers]; link = socket.socket(); fine = [1]; also_fine = fine
subprocess.Popen(["sleep", "71"]);"""
    with box.session() as session:
        session.run(code).raise_for_status()
        (branch,) = session.fork()
        assert session.run("next(numbers)").output == "0\n"
    with branch:
        assert names(branch.lost) == {
            ("python", "numbers"),
            ("python", "holder"),
            ("python", "link"),
            (None, "sleep 71"),
        }
        first = branch.run("fine is also_fine")
        assert first.output.startswith("True\n[The session was restored from a snapshot. These did not come along:\n")
        assert "- numbers, holder in Python: a generator cannot be saved\n" in first.output
        assert (first.lost, first.state_lost) == (branch.lost, False)
        assert branch.run("'numbers' in globals()").output == "False\n"


def test_a_variable_that_crashes_as_it_is_saved_or_loaded_costs_only_itself(box):
    code = """import os
class Saving:
    def __reduce__(self): os.abort()
class Loading:
    def __reduce__(self): return os.abort, ()
shared = [1]; before = shared; saving = Saving(); loading = [shared, Loading()]; after = shared"""
    with box.session() as session:
        session.run(code)
        (branch,) = session.fork()
    with branch:
        assert names(branch.lost) == {("python", "saving"), ("python", "loading")}
        assert branch.run("print(before is after, after)").stdout == "True [1]\n"


@pytest.mark.interface
def test_the_values_of_env_stay_out_of_the_file_and_come_from_whoever_resumes(box, tmp_path):
    with box.session(env={"KEY": SECRET}) as session:
        session.run("import os; key = os.environ['KEY']; other = 1; open('f', 'w').write(key); print(key)")
        session.run("key <- Sys.getenv('KEY')", language="r")
        session.run("key=$KEY", language="bash")
        snapshot = session.save(tmp_path / "snapshot")
    assert SECRET.encode() not in snapshot.path.read_bytes()
    with box.resume(snapshot, env={"KEY": SECRET}) as same:
        assert (same.lost, same.run("print(key, open('f').read())").output) == ([], f"{SECRET} {SECRET}\n")
    with box.resume(snapshot, env={"KEY": "another"}) as other:
        assert names(other.lost) == {("python", "key"), ("r", "key"), ("bash", "key"), (None, "/work/f")}
        assert other.run("print(other, os.environ['KEY'])").stdout == "1 another\n"
        assert other.run("echo $KEY", language="bash").output == "another\n"


@pytest.mark.interface
def test_a_snapshot_past_the_limit_is_refused_and_nothing_changes(box, tmp_path):
    target = tmp_path / "snapshot"
    target.write_text("earlier")
    with box.session(max_snapshot_bytes="1MiB") as session:
        session.run("large = bytes(30_000_000)")
        with pytest.raises(kernelexec.SnapshotError, match=r"over 1 MiB.*max_snapshot_bytes"):
            session.save(target)
        assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "earlier")
        assert session.run("len(large); large = None").output == ""
        assert session.save(target).size < 2**20
    with pytest.raises(kernelexec.SnapshotError, match="max_snapshot_bytes"):
        box.resume(target, max_snapshot_bytes="2KiB")


@pytest.mark.interface
def test_a_damaged_snapshot_gives_a_clear_error(box, tmp_path):
    with box.session() as session:
        whole = session.save(tmp_path / "whole").path.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    for content, says in (
        (whole[:-1], "cut short"),
        (flipped, "checksum"),
        (b"", "not a snap"),
        (b"PK" * 99, "not a snap"),
    ):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(kernelexec.SnapshotError, match=says):
            box.resume(tmp_path / "bad")
    with pytest.raises(kernelexec.SnapshotError, match="No such file"):
        box.resume(tmp_path / "missing")


@pytest.mark.interface
def test_a_session_is_found_by_its_id_until_it_is_closed(box):
    session = box.session(language="r", files={"a.csv": "1"})
    session.run("x <- 5")
    session_id = session.id
    del session
    attached = box.attach(session_id)
    assert (attached.run("x").output, attached.offer().settings.language) == ("[1] 5\n", "r")
    assert "a.csv" in kernelexec.agents.CodeTool(attached).description
    tool = kernelexec.agents.CodeTool(box.attach(session_id))
    attached.close()
    assert attached.notebook()["cells"][1]["source"] == "x <- 5"
    answer = tool.run({"code": "x"})
    assert answer.is_error and "was closed" in answer.texts[0]
    for gone in (session_id, "../guess", ""):
        with pytest.raises(kernelexec.ClosedError):
            box.attach(gone)


@pytest.mark.semantics
def test_a_kernel_that_has_died_since_the_last_cell_is_named(box):
    with box.session() as session:
        session.run(
            "import os, threading; x = 1; open('f', 'w').write('kept'); threading.Timer(0.1, os._exit, [0]).start()"
        )
        time.sleep(1)
        (branch,) = session.fork()
        assert "state is lost" in session.run("1").output
    with branch:
        assert (branch.lost, branch.download("f")) == (
            [Lost("python", "every variable", "its kernel had ended")],
            b"kept",
        )
