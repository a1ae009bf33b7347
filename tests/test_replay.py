"""A replayed notebook's files, and its image."""

import json

import nbformat
import psutil
import pytest
from support import cli

import kernelexec


def notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    return path


def test_replay_saves_the_last_version_of_each_file_and_overwrites_nothing(tmp_path):
    (out := tmp_path / "kernelexec-output").mkdir()
    (out / "a.txt").write_text("mine")
    cells = ["%%writefile a.txt\none", "%%writefile a.txt\ntwo", "import matplotlib.pyplot as plt; plt.plot([1]);"]
    many = "import os; os.mkdir('d')\nfor n in range(1100): open(f'd/{n}', 'w').close()"
    assert cli("replay", notebook(tmp_path / "n.ipynb", *cells, many), cwd=tmp_path).returncode == 0
    assert {path.name: path.read_text() for path in out.glob("*.*")} == {"a.txt": "mine", "a-2.txt": "two\n"}
    assert len(list(out.glob("d/*"))) == 1100


def test_replay_says_how_to_reach_the_data_beside_a_notebook(tmp_path):
    (tmp_path / "in.txt").write_text("data")
    path = notebook(tmp_path / "n.ipynb", "open('out.txt', 'w').write(open('in.txt').read())")
    done = cli("replay", path, "--check", cwd=tmp_path)
    assert (done.returncode, "--workdir or --file" in done.stderr) == (1, True)
    assert cli("replay", path, "--workdir", ".", cwd=tmp_path).returncode == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.txt", "n.executed.ipynb", "n.ipynb", "out.txt"]
    assert (tmp_path / "out.txt").read_text() == "data"


def test_replay_saves_the_workspace_as_it_is_at_the_end(tmp_path):
    cells = [
        "import numpy, os; m = numpy.memmap('map', 'u1', 'w+', shape=2); m[:] = 49\n!touch gone; echo a > old",
        "m[:] = 50; os.remove('gone'); os.rename('old', 'new')",
        "file = open('open', 'w'); file.write('unclosed')",
    ]
    assert cli("replay", notebook(tmp_path / "n.ipynb", *cells), cwd=tmp_path).returncode == 0
    saved = {path.name: path.read_text() for path in tmp_path.glob("kernelexec-output/*")}
    assert saved == {"map": "22", "new": "a\n", "open": "unclosed"}


def test_replay_saves_no_input_that_is_unchanged(box, tmp_path):
    result = box.run("open('changed', 'a').write('+')", files={"changed": "a", "embedded": "b"})
    (tmp_path / "given").touch()
    assert cli("replay", result.save_notebook(tmp_path / "n.ipynb"), "-f", "given", cwd=tmp_path).returncode == 0
    assert {path.name: path.read_text() for path in tmp_path.glob("kernelexec-output/*")} == {"changed": "a+"}


def test_replay_never_overwrites_a_newer_input_in_the_workdir(box, tmp_path):
    path = box.run("print(open('s.csv').read())", files={"s.csv": "1"}).save_notebook(tmp_path / "n.ipynb")
    (tmp_path / "s.csv").write_text("edited")
    done = cli("replay", path, "--check", "--workdir", tmp_path)
    assert (done.returncode, "would be overwritten" in done.stderr) == (2, True)
    assert (tmp_path / "s.csv").read_text() == "edited"


def test_replay_installs_packages_where_the_session_did(box, tmp_path):
    with box.session() as session:
        code = "import importlib.util; bool(importlib.util.find_spec('humanize'))"
        assert session.run(code).output == "False\n"
        session.install(["humanize==4.11.0"])
        assert session.run(code).output == "True\n"
        path = session.save_notebook(tmp_path / "n.ipynb")
    assert cli("replay", path, "--check").returncode == 0


@pytest.fixture(scope="module")
def from_slim(box, tmp_path_factory):
    """As if from an older release, whose image lacked one package."""
    result = box.run("import shutil; print(shutil.which('git'), shutil.which('tree'))", image="slim")
    content = json.loads(result.save_notebook(tmp_path_factory.mktemp("slim") / "n.ipynb").read_text())
    record = content["metadata"]["kernelexec"]["image_record"]
    record["lock"] = [line for line in record["lock"] if not line.startswith("tree ")]
    content["cells"][-1]["outputs"][0]["text"] = "None None\n"
    return content


def test_an_export_records_its_image_and_versions(box, server, tmp_path):
    with kernelexec.connect(server.url, token=server.token) as remote:
        paths = [target.run("1").save_notebook(tmp_path / f"{n}.ipynb") for n, target in enumerate((box, remote))]
    local, served = (nbformat.read(path, 4).metadata.kernelexec for path in paths)
    assert (local.image_record, local.versions) == (served.image_record, served.versions)
    assert "r-tidyverse" in local.image_record.conda
    assert local.versions.python == box.run("import platform; print(platform.python_version())").stdout.strip()
    assert local.versions.r == box.run("cat(format(getRversion()))", language="r").stdout
    assert local.versions.kernelexec == kernelexec.__version__


def test_replay_names_another_image_and_builds_the_recorded_one_when_asked(from_slim, tmp_path):
    (path := tmp_path / "n.ipynb").write_text(json.dumps(from_slim))
    done = cli("replay", path, "--check")
    assert (done.returncode, "made on the image slim-" in done.stderr, "--recorded-image" in done.stderr) == (
        1,
        True,
        True,
    )
    done = cli("replay", path, "--check", "--recorded-image")
    assert (done.returncode, "made on the image" in done.stderr) == (0, False), done.stderr


def test_the_host_runs_no_program_of_an_image_that_is_not_trusted(box, tmp_path):
    (spec := tmp_path / "other.toml").write_text('extends = "slim"\ntrusted = false')
    with kernelexec.Interpreter(image=spec) as other:
        image = other.run("1").environment["image"]
        commands = [child.cmdline() for child in psutil.Process().children() if child.status() != "zombie"]
    ((loader, _, libraries, bwrap, *_),) = (words for words in commands if image in words[0])
    assert all(f"{image}/trusted/" in path for path in (loader, *libraries.split(":"), bwrap))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda record: record.update(channel="other"), "may not choose"),
        (lambda record: record["lock"].append(f"x 1 0 ../other/noarch conda 1 {'0' * 64}"), "subdir"),
        (lambda record: record["lock"].append(f"../../other/noarch/x 1 0 noarch conda 1 {'0' * 64}"), "name"),
        (lambda record: record.update(pip=["x @ https://localhost/x.tar.gz"]), "URLs"),
        (lambda record: record.clear(), "is broken"),
    ],
)
def test_a_notebook_cannot_choose_where_its_image_comes_from(from_slim, tmp_path, change, says):
    content = json.loads(json.dumps(from_slim))
    change(content["metadata"]["kernelexec"]["image_record"])
    (path := tmp_path / "n.ipynb").write_text(json.dumps(content))
    done = cli("replay", path, "--recorded-image")
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("quotes", ["“”", '""'])
def test_the_check_reads_irkernels_warnings_in_any_quotes(tmp_path, quotes):
    def warned(code, *texts):
        outputs = [nbformat.v4.new_output("stream", name="stderr", text=text.format(*quotes)) for text in texts]
        return nbformat.v4.new_code_cell(code, outputs=outputs)

    in_f = "Warning message in f():\n{}b{}\n"
    cells = [
        warned("warning('a')", "Warning message:\n{}a{}\n"),
        warned("f <- function() warning('b'); { f(); f() }", in_f, in_f),
        warned("warning('new')", "Warning message:\n{}old{}\n"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "n.ipynb")
    done = cli("replay", tmp_path / "n.ipynb", "--check", "-l", "r")
    assert [line for line in done.stdout.splitlines() if line.startswith("Cell")] == ["Cell 3 differs:"]


def test_an_exports_r_magic_refuses_flags(box, tmp_path):
    with box.session() as session:
        session.run("x = 1")
        session.run("x", language="r")
        exported = session.notebook()
    exported["cells"][-1]["source"] = "%%R -i x\nx"
    nbformat.write(exported, tmp_path / "n.ipynb")
    assert "takes no flags, such as '-i x'" in cli("replay", tmp_path / "n.ipynb").stderr
    with box.session() as stock:
        stock.run(exported["cells"][0]["source"]).raise_for_status()
        assert "takes no flags, such as -i x" in stock.run("%%R -i x\nx").output
