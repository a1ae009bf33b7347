import json
import os
import signal
import subprocess

import psutil
import pytest
from support import CLI, PNG, cli, eventually, processes_with, role_of


@pytest.fixture(autouse=True)
def _in_an_empty_folder(box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_streams_both_streams_and_exits_with_the_cells_code():
    done = cli("run", "-c", "import sys; print('out'); print('err', file=sys.stderr); sys.exit(7)")
    assert (done.returncode, done.stdout, done.stderr) == (
        7,
        "out\n",
        "err\n[The cell exited with code 7.]\n",
    )


@pytest.mark.parametrize(
    ("name", "code"), [("a.py", "print(6 * 7)"), ("A.R", "cat(6 * 7, '\\n')"), ("a.SH", "echo $((6 * 7))")]
)
def test_a_files_name_gives_its_language(tmp_path, name, code):
    (tmp_path / name).write_bytes(f"\ufeff{code}\r\n".encode())
    assert cli("run", name).stdout.strip() == "42"


def test_code_comes_from_stdin_and_settings_from_flags(tmp_path):
    (tmp_path / "in.txt").write_text("file")
    done = cli(
        "run",
        "-",
        "-l",
        "bash",
        "--env",
        "A=x=y",
        "--file",
        "in.txt",
        "-f",
        "b=in.txt",
        "--json",
        input="echo $A; cat in.txt b",
    )
    assert json.loads(done.stdout)["output"] == "x=y\nfilefile"


def test_only_colour_reaches_the_terminal():
    assert cli("run", "-c", r"print('\x1b[31mred\x1b[2J\x1b]52;c;x\x07\x9b!')").stdout == "\x1b[31mred!\n"


def test_attachments_are_saved_beside_what_is_there(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/figure-1.png").write_text("mine")
    done = cli("run", "-l", "r", "-c", "plot(1); writeLines('x', '\\033[2Ja')", "--out", "out")
    assert "Saved out/figure-1-2.png" in done.stderr
    assert "\x1b" not in done.stderr
    assert (
        (tmp_path / "out/figure-1.png").read_text(),
        (tmp_path / "out/figure-1-2.png").read_bytes()[:8],
    ) == ("mine", PNG)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["absent.py"], "Cannot read absent.py"),
        (["-c", "1", "--timeout", "1"], "5 to 600"),
        (["-c", "1", "-l", "c"], "'bash'"),
        (["a.ipynb"], "replay"),
        (["wide.py"], "UTF-8"),
    ],
)
def test_bad_input_is_one_clear_line(tmp_path, words, says):
    (tmp_path / "wide.py").write_text("print(1)", encoding="utf-16")
    done = cli("run", *words)
    assert (done.returncode, says in done.stderr, done.stderr.count("\n")) == (2, True, 1)


def test_ctrl_c_kills_the_cell_and_a_run_pays_for_one_sandbox_and_no_preload():
    code = "import os, sys; print('pandas' in sys.modules); os.system('sleep 66.25') # pandas"
    with subprocess.Popen(
        [*CLI, "run", "-c", code],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        assert run.stdout.readline() == "False\n"
        assert [*map(role_of, psutil.Process(run.pid).children(recursive=True))].count("pid 1") == 1
        run.send_signal(signal.SIGINT)
        assert (run.wait(10), run.stderr.read()) == (130, "")
    assert eventually(lambda: not processes_with("66.25"))


@pytest.mark.parametrize("variables", [{"KERNELEXEC_CPUS": "1"}, {"KERNELEXEC_IMAGE": "slim"}, {}], ids=str)
def test_a_head_start_on_a_wrong_guess_changes_nothing(box, variables):
    code = "import os, importlib.util as u; print(os.cpu_count(), bool(u.find_spec('pandas')))"
    command = [*CLI, "run", "-c", code, "--", "r"]  # Its last word suggests the wrong language.
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    cpus = variables.get("KERNELEXEC_CPUS", box.offer().settings.cpus)
    assert done.stdout == f"{cpus} {'KERNELEXEC_IMAGE' not in variables}\n"


def test_a_reader_that_leaves_ends_the_run_quietly():
    with subprocess.Popen(
        [*CLI, "run", "-l", "bash", "-c", "yes"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        run.stdout.close()
        assert (run.wait(10), run.stderr.read()) == (141, b"")


def test_doctor_runs_each_language_and_reports_the_limits():
    done = cli("doctor", "--no-cgroups")
    assert done.returncode == 0
    assert all(
        word in done.stdout
        for word in ("bubblewrap", "standard-", "watchdog", "python     ok", "r          ok", "bash       ok")
    )


def test_doctor_names_a_missing_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    done = cli("doctor", "--runtime", "gvisor")
    assert (done.returncode, "--host-uds=create" in done.stdout) == (1, True)


def test_an_output_folder_that_cannot_be_written_is_refused_before_the_cell_runs(tmp_path):
    (tmp_path / "taken").write_text("")
    done = cli("run", "-c", "print('ran')", "--out", "taken/below")
    assert (done.returncode, done.stdout, "not a writable folder" in done.stderr) == (2, "", True)
