"""`script=True` gives what the interpreter itself gives, errors included."""

import re

import nbformat
import pytest
from support import cli, run_in_image

import kernelexec

PROGRAMS = {"python": ("python", "job.py"), "r": ("Rscript", "job.R"), "bash": ("bash", "job.sh")}
SCRIPTS = [
    ("python", "print(1)\n6 * 7"),
    ("python", "import atexit; atexit.register(print, 'end')\ndef f(): return 1 / 0\nprint('a'); f()"),
    ("python", "try: {}['k']\nexcept KeyError as error: raise ValueError('no') from error"),
    ("python", "print('never')\n%time 1"),
    ("python", "await f()"),
    ("python", "import threading, time; threading.Thread(target=lambda: (time.sleep(0.3), print('late'))).start()"),
    ("python", "import sys; sys.exit('bad')"),
    ("python", "input('n? ')"),
    ("python", "import sys; sys.excepthook = lambda *error: print('own'); 1 / 0"),
    ("r", "1 + 1\nhead(cars, 2)\ninvisible(3)"),
    ("r", "f <- function() stop('boom')\ng <- function() f()\ncat('a\\n'); g(); cat('never')"),
    ("r", "f <- function() { warning('first'); stop('then') }; f()"),
    ("r", "stop('top')"),
    ("r", "nope + 1"),
    ("r", "as.integer('a'); quit(status = 3)"),
    ("r", "cat('runs\\n')\nx y"),
    ("r", "dplyr::filter(cars, nope > 1)"),
    ("bash", "echo a; nope; wc -l < $0; exit 3"),
    ("bash", "echo runs\nif then"),
]


@pytest.mark.parametrize(("language", "code"), SCRIPTS)
def test_a_script_gives_its_interpreters_streams_and_exit_code(box, tmp_path, language, code):
    program, name = PROGRAMS[language]
    (tmp_path / name).write_text(code)
    expected = run_in_image([program, f"/work/{name}"], tmp_path)
    with box.session() as session:
        for target in (box, session):
            result = target.run(code, language=language, script=True)
            stderr = re.sub(r"\.cell_\w+\.\w+", name, result.stderr)
            assert (result.stdout, stderr, result.exit_code) == (expected.stdout, expected.stderr, expected.returncode)
            assert result.output.count("Traceback") == result.stderr.count("Traceback")


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"args": "-n 2"}, "list of strings"),
        ({"args": [2]}, "list of strings"),
        ({"args": ["a\0"]}, "NUL"),
        ({"args": ["a" * 100_000]}, "100,000 bytes"),
        ({"stdin": 3}, "text or bytes"),
        ({"stdin": bytes(65 * 2**20)}, "64 MiB"),
        ({"script": "job.py"}, "True or False"),
    ],
)
def test_bad_input_for_a_script_is_refused(box, given, says):
    with pytest.raises(kernelexec.InputError, match=says):
        box.run("1", **given)


def test_each_cell_of_a_map_has_its_own_input(box):
    cells = [{"code": "print(int(input()) * 2)", "stdin": str(n)} for n in range(3)]
    assert [result.stdout for result in box.map(cells, script=True)] == ["0\n", "2\n", "4\n"]


def test_the_command_passes_arguments_and_input(tmp_path):
    (tmp_path / "job.R").write_text("commandArgs(TRUE); readLines('stdin'); stop('no')")
    done = cli("run", "job.R", "--script", "--stdin", "-", "--", "a", "--json", "--", input="in\n", cwd=tmp_path)
    assert (done.stdout, done.returncode) == ('[1] "a"      "--json" "--"    \n[1] "in"\n', 1)
    assert done.stderr == "Error: no\nExecution halted\n"


@pytest.mark.parametrize(("flags", "folder"), [(["-f", "n.txt"], "kernelexec-output"), (["--workdir", "."], ".")])
def test_the_command_renders_r_markdown(tmp_path, flags, folder):
    text = "\ufeff---\r\ntitle: Sum\r\n---\r\n\r\n```{r}\r\nscan('n.txt', quiet = TRUE) * 7\r\nplot(1)\r\n```\r\n"
    (tmp_path / "it's.RMD").write_bytes(text.encode())
    (tmp_path / "n.txt").write_text("6")
    done = cli("run", "it's.RMD", *flags, cwd=tmp_path)
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    (page,) = (path for path in tmp_path.rglob("*") if path.is_file() and path.name not in ("it's.RMD", "n.txt"))
    assert (page.parent, page.suffix) == (tmp_path / folder, ".html")
    assert all(part in page.read_text() for part in ("[1] 42", "<title>Sum", "data:image/png"))


def test_replay_gives_a_cell_its_recorded_input(box, tmp_path):
    code = "import sys; print(sys.argv[1:], sys.stdin.buffer.read()); 1"
    with box.session() as session:
        session.run(code, stdin=b"\xff", args=["a"], script=True)
        session.run(code, stdin="text")
        path = session.save_notebook(tmp_path / "run.ipynb")
    assert cli("replay", path, "--check").returncode == 0

    box.run(code, stdin="key=hunter2", args=["hunter2"], env={"KEY": "hunter2"}).save_notebook(path)
    assert "hunter2" not in path.read_text()
    assert nbformat.read(path, 4).cells[-1].metadata.kernelexec.invocation.args == ["[env:KEY]"]


def test_a_script_in_a_session_has_the_files_and_leaves_the_variables_alone(box):
    with box.session() as session:
        session.run("x = 1; open('in', 'w').write('a')")
        result = session.run(
            "print('x' in dir()); x = 2; out = open('out', 'w'); out.write(open('in').read())", script=True
        )
        assert (result.stdout, result.attachments[0].data) == ("False\n", b"a")
        assert session.run("import os; os.abort()", script=True).state_lost is False
        assert session.run("x").output == "1\n"


def test_a_script_in_the_workdir_runs_where_it_lies(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/helper.py").write_text("N = 6")
    (tmp_path / "sub/job.py").write_text("import helper, sys; print(helper.N * int(sys.argv[1]))")
    assert cli("run", "sub/job.py", "--script", "--workdir", ".", "--", "7", cwd=tmp_path).stdout == "42\n"
