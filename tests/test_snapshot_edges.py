"""What snapshots do with awkward sessions, other images and forged files. tests/behaviour has the usual uses."""

import asyncio
import io
import json
import random

import pytest
from support import ROOT, eventually, processes_with

import kernelexec
from kernelexec.snapshots import file as snapshot_file
from kernelexec.snapshots.manifest import Packages, Part


def reasons(session):
    return {item.name: item.reason for item in session.lost}


def forked(box, code, **settings):
    with box.session(**settings) as session:
        session.run(code).raise_for_status()
        return session.fork()[0]


def forged(path, change_parts=bytes, **changes):
    """A copy of a snapshot, changed and given a right checksum."""
    whole = path.read_bytes()
    contents = snapshot_file.read(io.BytesIO(whole))
    with path.with_name("forged").open("wb") as file:
        writer = snapshot_file.Writer(file, 2**30)
        writer.write(change_parts(whole[snapshot_file.HEADER_SIZE : contents.manifest.end_of_parts]))
        writer.finish(contents.manifest.model_copy(update=changes), contents.entries, {})
    return path.with_name("forged")


def test_a_snapshot_of_version_1_opens_whole(box):
    with box.resume(ROOT / "tests/stored/version-1.snapshot") as session:
        assert session.lost == []
        assert session.run(
            "print(table.n.sum(), view.base is grid, double(Point(2).x), open('in.txt').read())"
        ).output == ("3 True 4 given\n")
        assert session.run("cat(round(coef(model)[[2]], 2), counter())", language="r").output == "3.93 2"
        assert session.run("greet; echo ${list[1]}", language="bash").output == "hi\nb\n"
        assert "A note" in [cell["source"] for cell in session.notebook()["cells"]]


def test_saving_runs_no_code_in_the_session_and_a_stuck_variable_costs_only_itself(box):
    code = """import time
asked = []
class Counting:
    def __getstate__(self): asked.append(1); print("asked"); return {}
class Stuck:
    def __reduce__(self): time.sleep(99)
counting, stuck = Counting(), Stuck()"""
    with box.session(timeout=1) as session:
        session.run(code)
        with session.fork()[0] as branch:
            assert reasons(branch) == {"stuck": "saving it made no progress for 3 seconds"}
        assert session.run("asked").output == "[]\n"


def test_a_value_that_fails_to_load_takes_only_its_holders(box):
    code = """class Bad:
    def __getstate__(self): return 1
    def __setstate__(self, state): raise ValueError("no")
inner = [1]; cycle = [inner]; back = [cycle]; cycle += [back, Bad()]; alias = inner"""
    with forked(box, code) as branch:
        assert reasons(branch) == {"cycle": "ValueError: no", "back": "ValueError: no"}
        assert branch.run("print(alias is inner, 'back' in dir())").stdout == "True False\n"


def test_what_r_cannot_save_is_named(box):
    code = "link <- DBI::dbConnect(RSQLite::SQLite()); log <- file('log', 'w'); cat('a', file = log); n <- 1"
    with forked(box, code, language="r") as branch:
        assert reasons(branch).keys() == {"link", "log"}
        assert branch.run("cat(n, exists('link'), readLines('log', warn = FALSE))").stdout == "1 FALSE a"


def test_a_file_that_is_being_written_is_saved_at_one_moment_and_its_writer_goes_on(box):
    with box.session(language="bash") as session:
        session.run("while :; do n=$((n + 1)); echo $n >> a; echo $n >> z; done & head -c 50M /dev/zero > m")
        with session.fork()[0] as branch:
            assert branch.run("echo $(($(wc -l < a) - $(wc -l < z)))").stdout in ("0\n", "1\n")
        assert session.run("before=$(wc -l < a); sleep 0.2; (($(wc -l < a) > before))").status == "ok"


def test_packages_come_along_and_so_do_their_values(box, tmp_path):
    with box.session(packages=["sqlparse"]) as session:
        pins = session.install(["polars"])["packages"]
        session.run("import polars, sqlparse; table = polars.DataFrame({'n': [1, 2]}); plan = table.lazy().sum()")
        snapshot = session.save(tmp_path / "snapshot")
    with box.resume(snapshot) as resumed, resumed.fork()[0] as branch:
        result = branch.run("print(plan.collect().item(), table['n'].max(), sqlparse.format('a'))")
        assert (result.output, result.environment["packages"]) == ("3 2 a\n", pins)
    older = Packages(packages=("sqlparse==0.5.1", "tomli==2.0.1"))
    with box.resume(forged(snapshot.path, pins=older)) as resumed:
        installed = resumed.install()["packages"]
        assert "sqlparse==0.5.1" in installed and "tomli==2.0.1" not in installed


def test_with_another_image_the_files_open_and_the_missing_variables_are_named(box, tmp_path):
    with box.session() as session:
        session.run("import networkx; graph = networkx.path_graph(2); n = 1; open('f', 'w').write('kept')")
        session.run("total <- 1", language="r")
        snapshot = session.save(tmp_path / "snapshot")
    with box.resume(snapshot, image="slim") as resumed:
        assert reasons(resumed) == {
            "networkx": "ModuleNotFoundError: No module named 'networkx'",
            "graph": "ModuleNotFoundError: No module named 'networkx'",
            "total": "the image does not have that language",
        }
        assert resumed.run("print(n, open('f').read())").stdout == "1 kept\n"


def test_files_that_do_not_fit_or_would_replace_a_workdirs_are_refused(box, tmp_path):
    with box.session(files={"f": bytes(3 * 2**20)}) as session:
        snapshot = session.save(tmp_path / "snapshot")
    with pytest.raises(kernelexec.SnapshotError, match=r"No space left.*disk"):
        box.resume(snapshot, disk="1MiB")
    with pytest.raises(kernelexec.SnapshotError, match="workdir"):
        box.resume(snapshot, workdir=tmp_path)


def test_a_forged_snapshot_gives_an_error_or_a_working_session_and_reaches_nothing(box, tmp_path):
    with box.session(files={"file-with-a-long-name": "1"}) as session:
        session.run("x = [1, 'a', {2: 3}]")
        session.run("x=1", language="bash")
        path = session.save(tmp_path / "snapshot").path
    escaping = forged(path, lambda parts: parts.replace(b"/work/file-with-a-long-name", b"/work/../usr/bin/not-for-it"))
    with pytest.raises(kernelexec.SnapshotError, match="Read-only"):
        box.resume(escaping)
    with pytest.raises(kernelexec.SnapshotError, match="outside the file"):
        box.resume(forged(path, files=Part(offset=64, size=2**40)))
    for name in ("--index-url=x", "evil @ file:///etc", "../x.whl"):
        with pytest.raises(kernelexec.SnapshotError, match="refused"):
            box.resume(forged(path, installs=[Packages(), Packages(packages=(name,))]))

    choices = random.Random(3)

    def scramble(parts):
        scrambled = bytearray(parts)
        for _ in range(3):
            scrambled[choices.randrange(len(parts))] = choices.randrange(256)
        return bytes(scrambled)

    for _ in range(15):
        try:
            with box.resume(forged(path, scramble), timeout=3) as session:
                assert session.run("echo ran", language="bash").stdout == "ran\n"
                json.dumps(session.notebook())
        except kernelexec.SnapshotError as error:
            assert "cannot be restored" in str(error)


def test_a_fork_is_all_or_none_even_if_it_is_cancelled(box):
    async def main():
        async with kernelexec.AsyncInterpreter(max_sessions=4, language="bash") as aio, aio.session() as session:
            await session.run("x=1; sleep 74.25 &")
            with pytest.raises(kernelexec.CapacityError, match="max_sessions"):
                await session.fork(4)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.fork(3), 0.005)
            assert (await session.run("echo $x")).output == "1\n" and processes_with("74.25")
            await asyncio.sleep(0.3)
            assert await aio.sessions() == [session.id]
            branches = await session.fork(3)
            async with aio.attach(branches[0].id) as attached:
                assert (await attached.run("echo $x")).stdout == "1\n"

    asyncio.run(main())
    assert eventually(lambda: not processes_with("74.25"))
