import pytest

import kernelexec


@pytest.fixture
def box(local_box):
    return local_box


def test_a_mount_is_live_and_read_only(box, backend, tmp_path):
    folder = tmp_path / "a folder, with: marks"
    folder.mkdir()
    folder.chmod(0o700 if backend == "bubblewrap" else 0o777)
    if backend == "podman":
        with pytest.raises(kernelexec.InputError, match="comma"):
            box.run("", mounts={"/data": folder})
        folder = folder.rename(tmp_path / "a folder with: marks")
    (folder / "f.txt").write_text("one\n")
    (tmp_path / "outside").write_text("secret")
    (folder / "link").symlink_to(tmp_path / "outside")
    with box.session(mounts={"/data/in": folder}, language="bash") as session:
        result = session.run("cat /data/in/f.txt /data/in/link /data/outside; touch /data/in/new")
        assert (result.stdout, "Read-only" in result.stderr) == ("one\n", True)
        (folder / "g.txt").write_text("two\n")
        assert session.run("cat /data/in/g.txt").stdout == "two\n"
    assert "No such file" in box.run("ls /data", language="bash").stderr


def test_extra_packages_are_there_read_only_and_only_when_asked_for(box):
    code = "import sqlparse, os; print(sqlparse.__version__, os.access(sqlparse.__file__, os.W_OK)); os.system('sqlformat --version');"
    result = box.run(code, packages="# SQL\r\nSQLparse==0.5.1\r\n")
    assert result.stdout == "0.5.1 False\n0.5.1\n"
    assert result.environment["packages"] == ["sqlparse==0.5.1"]
    assert box.run("import sqlparse").error.name == "ModuleNotFoundError"


def test_another_version_of_a_preloaded_library_takes_effect(box):
    code = "import pandas, dateutil; print(dateutil.__version__, pandas.Timestamp('2024-01-02').day)"
    box.warm(code, packages=["python-dateutil==2.8.2"])
    assert box.run(code, packages=["python-dateutil==2.8.2"]).output == "2.8.2 2\n"


def test_a_failed_install_gives_the_resolvers_reason(box):
    with pytest.raises(kernelexec.PackageError, match=r"(?s)No solution.*tabulate==99"):
        box.run("", packages=["tabulate==99"])


def test_r_packages_are_there_read_only_and_only_when_asked_for(local_box):
    code = "library(tseries, quietly = TRUE); cat(class(adf.test(lh)), file.access(find.package('zoo'), 2))"
    result = local_box.run(code, language="r", r_packages="# series\r\nTSeries\r\n")
    assert result.stdout == "htest -1", result.output
    assert {"tseries", "zoo"} <= {pin.partition("==")[0] for pin in result.environment["r_packages"]}
    assert "r_packages=" in local_box.run("library(zoo)", language="r").output


def test_a_session_gains_packages_and_keeps_its_state(local_box):
    with local_box.session(packages=["humanize==4.11.0"]) as session, local_box.session() as neighbour:
        session.run("import humanize; x = 1\ntry: import sqlparse\nexcept ImportError: pass")
        session.run("x <- 2", language="r")
        session.run("x=3", language="bash")
        added = session.install(["sqlparse==0.5.1"], r_packages=["zoo"])
        assert added["packages"] == ["humanize==4.11.0", "sqlparse==0.5.1"]
        code = "import sqlparse, os; print(x, sqlparse.__version__, os.access(sqlparse.__file__, os.W_OK), humanize.apnumber(2))"
        assert session.run(code).output == "1 0.5.1 False two\n"
        assert session.run("cat(x, zoo::rollmean(1:3, 3))", language="r").output == "2 2"
        result = session.run("echo $x; sqlformat --version; Rscript -e 'cat(class(zoo::zoo()))'", language="bash")
        assert (result.output, result.environment["r_packages"]) == ("3\n0.5.1\nzoo", added["r_packages"])
        assert neighbour.run("ls -A /opt/packages", language="bash").output == ""


def test_the_folders_of_other_sandboxes_lead_to_ours_unless_one_is_mounted(local_box, backend, tmp_path):
    result = local_box.run("touch /workspace/a /root/b; ls ~", language="bash")
    assert (result.stdout, [attachment.name for attachment in result.attachments]) == ("b\n", ["a"])
    if backend == "bubblewrap":  # An engine would import the image a second time.
        tmp_path.chmod(0o755)
        (tmp_path / "shown").touch()
        mounted = local_box.run("ls /workspace; ls", language="bash", mounts={"/workspace": tmp_path})
        assert mounted.stdout == "shown\n"
