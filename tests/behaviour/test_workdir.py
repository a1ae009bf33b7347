"""A host folder as the workspace. docs/security.md names some of these tests."""

import os
import stat
import subprocess
import sys

import pytest
from support import eventually

import kernelexec

OWNER = (4321, 4322) if os.geteuid() == 0 else (os.getuid(), os.getgid())


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    """One for all the tests, as each workdir has templates of its own."""
    folder = tmp_path_factory.mktemp("my project")
    os.chown(folder, *OWNER)
    return folder


@pytest.fixture
def folder(shared_folder):
    yield shared_folder
    subprocess.run(["find", shared_folder, "-mindepth", "1", "-delete"], check=True)


def write(path, text):
    path.write_text(text)
    os.chown(path, *OWNER)


def test_the_folder_is_live_and_keeps_what_cells_write_for_its_owner(local_box, folder, language):
    code = {
        "python": "import os; os.mkdir('d'); open('d/out', 'w').write(open('in').read()); os.remove('old')",
        "r": "dir.create('d'); file.copy('in', 'd/out'); unlink('old')",
        "bash": "mkdir d; cp in d/out; rm old",
    }[language]
    with local_box.session(workdir=folder, language=language, files={"sent": "x"}) as session:
        write(folder / "in", "late")
        write(folder / "old", "")
        result = session.run(code).raise_for_status()
        assert [(file.name, file.data) for file in result.attachments] == [("d/out", b"late")]
        assert sorted(os.listdir(folder)) == ["d", "in", "sent"]
        assert (session.list_files(), session.download("in")) == ({"d/out": 4, "in": 4, "sent": 1}, b"late")
        assert session.run("whoami; git init -q /tmp/.r", language="bash").output == "user\n"
    assert {(path.stat().st_uid, path.stat().st_gid) for path in folder.rglob("*")} == {OWNER}


@pytest.mark.parametrize("code", ["print(__file__[:6])", "import os; os.abort()", "while True: pass"])
def test_nothing_of_ours_is_left_however_a_call_ends(local_box, folder, code):
    assert local_box.run(code, workdir=folder, timeout=1).attachments == []
    assert os.listdir(folder) == []


def test_calls_side_by_side_do_not_take_each_others_cell_files(local_box, folder):
    code = "import time; time.sleep(0.3); print(len(open(__file__).read()))"
    assert {result.stdout for result in local_box.map([code] * 3, workdir=folder)} == {f"{len(code)}\n"}


def test_the_folder_counts_as_neither_memory_nor_disk(local_box, folder):
    code = "head -c 400M /dev/zero > big"
    result = local_box.run(code, language="bash", workdir=folder, memory="256MiB", disk="8MiB")
    assert (result.status, (folder / "big").stat().st_size) == ("ok", 400 * 2**20)


def test_the_host_follows_no_link_in_a_workdir(local_box, folder, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    with local_box.session(workdir=folder) as session:
        result = session.run(f"ln -s {tmp_path}/secret file; ln -s {tmp_path} out", language="bash")
        assert (result.status, result.attachments, session.list_files()) == ("ok", [], {})
        for name in ("file", "out/secret"):
            with pytest.raises(kernelexec.MissingFileError):
                session.download(name)
        with pytest.raises(kernelexec.InputError):
            session.upload({"out/secret": "changed"})
        session.upload({"file": "changed"})
    assert (tmp_path / "secret").read_text() == "hunter2"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a file of another user's")
def test_a_root_host_reads_nothing_for_a_cell_that_the_cell_cannot(local_box, folder):
    (folder / "closed").write_text("hunter2")
    (folder / "closed").chmod(0o600)
    with local_box.session(workdir=folder) as session:
        assert session.run("mv closed moved", language="bash").attachments == []
        with pytest.raises(kernelexec.MissingFileError):
            session.download(*os.listdir(folder))


def test_a_cell_cannot_leave_a_set_id_program(local_box, folder):
    code = """
import contextlib, os
open('a', 'w').close()
for mode in (0o4755, 0o2755):
    for attempt in (lambda: os.chmod('a', mode), lambda: os.fchmod(os.open('a', 0), mode),
                    lambda: os.open('b', os.O_CREAT, mode), lambda: os.mknod('c', mode)):
        with contextlib.suppress(PermissionError):
            attempt()
os.chmod('a', 0o755)
"""
    local_box.run(code, workdir=folder).raise_for_status()
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {"a": 0o755}


def test_what_kernelexec_runs_is_read_only_in_a_workdir(local_box, backend, tmp_path, monkeypatch):
    (tmp_path / "tools/venv").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "tools/venv"))
    code = (
        "for step in 'touch tools/venv/x' 'mv tools/venv v' 'mv tools t' 'touch tools/x'; do $step && echo $step; done"
    )
    assert local_box.run(code, language="bash", workdir=tmp_path).stdout == "touch tools/x\n"
    assert (tmp_path / "tools/x").stat().st_uid == os.getuid()


def test_processes_are_limited_whoever_owns_the_folder(local_box, tmp_path):
    code = "import subprocess\nfor n in range(99): subprocess.Popen(['sleep', '9'])"
    assert local_box.run(code, workdir=tmp_path, processes=32).error.name == "BlockingIOError"


def test_a_killed_host_leaves_no_cell_file(backend, folder):
    if backend == "http":
        pytest.skip("a request cannot have a workdir")
    host = "import kernelexec, sys; kernelexec.run('import time; time.sleep(60)', workdir=sys.argv[1], runtime=sys.argv[2])"
    with subprocess.Popen([sys.executable, "-c", host, folder, backend]) as process:
        assert eventually(lambda: os.listdir(folder), 60)
        process.kill()
    assert eventually(lambda: not os.listdir(folder))


def test_a_workdir_that_cannot_be_had_is_refused_with_the_reason(box, backend, tmp_path):
    if backend == "http":
        refusals = {tmp_path: "only its operator"}
    else:
        refusals = {tmp_path / "nope": "not a folder", box.offer().settings.cache_dir / "images": "in cache_dir"}
    for workdir, reason in refusals.items():
        with pytest.raises(kernelexec.InputError, match=reason):
            box.run("1", workdir=workdir)


def test_closing_a_session_writes_out_its_open_files(local_box, folder):
    with local_box.session(workdir=folder) as session:
        session.run("file = open('python', 'w'); file.write('kept')")
        session.run("con <- file('r', 'w'); cat('kept', file = con)", language="r")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"python": "kept", "r": "kept"}


def test_an_upload_leaves_a_private_file_private_and_one_in_place_alone(local_box, folder):
    for name in ("same", "replaced"):
        write(folder / name, "old")
        (folder / name).chmod(0o600)
    before = (folder / "same").stat()
    local_box.run("", workdir=folder, files={"same": folder / "same", "replaced": "new", "copy": folder / "same"})
    assert (folder / "same").stat().st_ctime_ns == before.st_ctime_ns
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
