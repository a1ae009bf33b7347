import json
import os
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from support import ROOT, cli, package_folder, run_in_image

NAME = 'da ta/it\'s "é" $(x).bin'
CELLS = {
    "python": [
        "import glob; data = open(glob.glob('da ta/*')[0], 'rb').read()",
        "1 / 0",
        "import time; time.sleep(99)",
        "import os; os.abort()",
        "import glob; print(len(open(glob.glob('da ta/*')[0], 'rb').read()))",
    ],
    "r": [
        "path <- Sys.glob('da ta/*')",
        "stop('no')",
        "Sys.sleep(99)",
        "quit(status = 3)",
        "cat(file.size(Sys.glob('da ta/*')), '\\n')",
    ],
    "bash": ["path=$(echo da*/*)", "false", "sleep 99", "kill -9 $$", "cat da*/* | wc -c"],
}


@pytest.fixture(scope="module")
def stock_jupyter(box):
    """Runs a notebook with nbclient and the stock kernels, in an empty folder, where there is no kernelexec."""
    packages = package_folder(box, "nbclient")

    def execute(path):
        (folder := path.parent / "empty").mkdir()
        script = "import nbclient, nbformat; nb = nbformat.read('/run/in.ipynb', 4); nbclient.execute(nb, timeout=60); print(nbformat.writes(nb))"
        command = ["bash", "-c", f'python -m bash_kernel.install >&2; python -c "{script}"']
        done = run_in_image(
            command,
            folder,
            {"/run/in.ipynb": path, "/opt/packages": packages},
            {"PYTHONPATH": "/opt/packages", "MPLBACKEND": "inline"},
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return nbformat.reads(done.stdout, 4)

    return execute


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs).strip()


def test_a_one_language_notebook_reruns_in_stock_jupyter(box, stock_jupyter, tmp_path, language):
    with box.session(language=language, files={NAME: bytes(range(256)) * 20}) as session:
        session.note("# Notes")
        for code in CELLS[language]:
            session.run(code, timeout=1 if "99" in code else 30)
    notebook = nbformat.read(path := session.save_notebook(tmp_path / "run.ipynb"), 4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == {"python": "python3", "r": "ir", "bash": "bash"}[language]
    assert [cell.metadata.get("tags") for cell in notebook.cells[3:6]] == [
        ["failed", "raises-exception"],
        ["timed-out", "skip-execution"],
        ["failed", "skip-execution"],
    ]
    assert printed(stock_jupyter(path).cells[-1]) == printed(notebook.cells[-1]) == "5120"
    assert cli("replay", path, "--check").returncode == 0


def test_the_mixed_example_reruns_in_stock_jupyter_and_replays(stock_jupyter, tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "examples/three_languages.py"], cwd=tmp_path, check=True, capture_output=True
    )
    path = tmp_path / "kernelexec-output/sales.ipynb"
    for notebook in (nbformat.read(path, 4), stock_jupyter(path)):
        clean, aggregate, model = [cell for cell in notebook.cells if cell.cell_type == "code"][-3:]
        assert printed(clean) == "25 sales.csv"
        assert "<table" in aggregate.outputs[0].data["text/html"]
        assert ["image/png" in output.data for output in model.outputs] == [False, True]
    assert cli("replay", path, "--check").returncode == 0


def test_a_mixed_notebook_keeps_state_errors_and_tool_results_in_stock_jupyter(box, stock_jupyter, tmp_path):
    with box.session(tools={"double": lambda n: 2 * n}) as session:
        session.run("mkdir d; cd d; n=4; f() { echo $n ${PWD##*/}; }; cat; set -e; false", language="bash")
        session.run("x <- 5; stop('no')", language="r")
        session.run("", language="r")
        for code, language in (("f", "bash"), ("cat(x)", "r"), ("print(await double(n=3))", "python")):
            session.run(code, language=language)
    assert list(map(printed, stock_jupyter(session.save_notebook(tmp_path / "n.ipynb")).cells[-3:])) == [
        "4 d",
        "5",
        "6",
    ]


def test_a_result_saves_its_record_and_no_value_of_env(box, tmp_path):
    code = "import os; print(os.environ['KEY']); await echo(text=os.environ['KEY']); raise KeyError(os.environ['KEY'])"
    result = box.run(
        code, env={"KEY": "hunter2-secret"}, tools={"echo": lambda text: text}, packages=["sqlparse==0.5.1"]
    )
    path = result.save_notebook(tmp_path / "one.ipynb", note="*Why*")
    assert "hunter2" not in path.read_text()
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    record, cell = notebook.metadata.kernelexec, notebook.cells[-1]
    assert (record.env, record.packages, record.image[:9]) == (["KEY"], ["sqlparse==0.5.1"], "standard-")
    assert (printed(cell), cell.metadata.kernelexec.tool_calls[0]["result"]) == ("[env:KEY]", "[env:KEY]")
    assert cell.metadata.kernelexec.duration_ms == result.duration_ms


def test_a_large_input_is_named_with_its_hash_and_checked_on_replay(box, tmp_path):
    (big := tmp_path / "big.bin").write_bytes(os.urandom(6 * 2**20))
    path = box.run("wc -c < big.bin", language="bash", files=[big]).save_notebook(tmp_path / "n.ipynb")
    assert path.stat().st_size < 100_000
    assert cli("replay", path, "--check").returncode == 0
    big.write_bytes(b"other")
    assert "not the file" in cli("replay", path).stderr
    big.unlink()
    assert "needs the file 'big.bin'" in cli("replay", path).stderr


def test_a_reset_is_replayed(box, tmp_path):
    with box.session() as session:
        session.run("x = 1")
        session.reset()
        session.run("print('x' in globals())")
    assert cli("replay", session.save_notebook(tmp_path / "n.ipynb"), "--check").returncode == 0


def test_a_version_1_notebook_replays():
    assert cli("replay", ROOT / "tests/stored/version-1.ipynb", "--check").returncode == 0


def write(path, *cells, **metadata):
    nbformat.write(new_notebook(cells=list(cells), metadata=metadata), path)
    return path


def test_replay_writes_a_copy_stops_at_an_error_and_leaves_the_input(tmp_path):
    stale = [new_output("stream", text="stale")]
    path = write(
        tmp_path / "n.ipynb",
        new_markdown_cell("text"),
        new_code_cell("6 * 7"),
        new_code_cell("1 / 0"),
        new_code_cell("print(1)", outputs=stale),
    )
    original = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
    path.write_bytes(original)
    done = cli("replay", path)
    cells = nbformat.read(tmp_path / "n.executed.ipynb", 4).cells
    assert (done.returncode, "[2/3] cell 3: error" in done.stderr) == (1, True)
    assert (cells[1].outputs[0].data["text/plain"], cells[2].outputs[0].ename, cells[3].outputs) == (
        "42",
        "ZeroDivisionError",
        [],
    )
    assert cli("replay", path, "--allow-errors").returncode == 0
    assert cli("replay", path, "--out", path).returncode == 2
    assert path.read_bytes() == original


def test_check_shows_what_differs(tmp_path):
    cell = new_code_cell("cat('same\\nnew\\n')", outputs=[new_output("stream", text="same\nold\n")])
    done = cli("replay", write(tmp_path / "n.ipynb", cell, kernelspec={"name": "ir", "display_name": "R"}), "--check")
    assert (done.returncode, done.stdout.splitlines()[-3:]) == (1, [" same", "-old", "+new"])
    assert os.listdir(tmp_path) == ["n.ipynb"]


def test_a_notebook_from_a_stock_kernel_passes_the_check(stock_jupyter, tmp_path):
    codes = [
        "import pandas as pd; print('a'); pd.DataFrame({'x': [1, 2]})",
        "object()",
        "import matplotlib.pyplot as plt; plt.plot([1]); plt.show()",
    ]
    nbformat.write(stock_jupyter(write(tmp_path / "n.ipynb", *map(new_code_cell, codes))), tmp_path / "n.ipynb")
    done = cli("replay", tmp_path / "n.ipynb", "--check")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "not valid JSON"),
        ("[]", "not a notebook"),
        (
            '{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{"cell_type": "code"}]}',
            "not a valid notebook",
        ),
        (json.dumps(new_notebook(metadata={"language_info": {"name": "julia"}})), "'julia'"),
        (json.dumps(new_notebook(metadata={"kernelexec": {"version": 99}})), "newer kernelexec"),
    ],
)
def test_a_broken_notebook_gets_a_clear_error(tmp_path, text, says):
    (tmp_path / "n.ipynb").write_text(text)
    done = cli("replay", tmp_path / "n.ipynb")
    assert (done.returncode, says in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_a_value_of_env_is_left_out_however_it_is_spelled(box, tmp_path):
    key = "-----BEGIN\np&ss<w\\ord>SECRET\n-----END"
    with box.session(env={"KEY": key, "TOKEN": "token-SECRET-1"}, tools={"echo": lambda x: x}) as session:
        session.note("Uses token-SECRET-1")
        session.run(
            "import os, pandas; key = os.environ['KEY']; display(key, pandas.DataFrame([key])); await echo(x={key: 1})"
        )
        session.run("assert os.environ['TOKEN'] == 'token-SECRET-1'")
    assert "SECRET" not in session.save_notebook(tmp_path / "n.ipynb").read_text()


def test_recorded_tools_answer_as_the_real_ones_did_or_say_that_they_cannot(box, tmp_path):
    with box.session(tools={"echo": lambda x: x, "big": lambda n: "x" * n}) as session:
        session.run("import datetime; await echo(x=(1, {2: datetime.date(2024, 1, 2)}))")
        session.run("await echo()")
        session.reset()
        session.run("len(await big(n=9000))")
        assert cli("replay", session.save_notebook(tmp_path / "n.ipynb"), "--check").returncode == 0
        session.run("len(await big(n=900_000))")
    assert "no whole record" in cli("replay", session.save_notebook(tmp_path / "n.ipynb")).stderr


def test_later_uploads_are_replayed_in_their_place(box, tmp_path, language):
    enter = {
        "python": "import os; os.mkdir('s'); os.chdir('s')",
        "r": "dir.create('s'); setwd('s')",
        "bash": "mkdir s; cd s",
    }
    size = {"python": "os.path.getsize('../d')", "r": "file.size('../d')", "bash": "wc -c < ../d"}
    (tmp_path / "d").write_bytes(bytes(6 * 2**20))
    with box.session(language=language) as session:
        session.run(enter[language])
        for content in (b"a", tmp_path / "d"):
            session.upload({"d": content})
            session.run(size[language]).raise_for_status()
    assert cli("replay", session.save_notebook(tmp_path / "n.ipynb"), "--check").returncode == 0


def test_check_follows_updates_from_later_cells_and_sees_changed_hex(tmp_path):
    first = new_code_cell(
        "h = display('a', display_id=True)", outputs=[new_output("display_data", {"text/plain": "'b'"})]
    )
    changed = new_code_cell("print(hex(2**40))", outputs=[new_output("stream", text="0x20000000000\n")])
    done = cli("replay", write(tmp_path / "n.ipynb", first, new_code_cell("h.update('b')"), changed), "--check")
    assert [line for line in done.stdout.splitlines() if "differs" in line] == ["Cell 3 differs:"]
