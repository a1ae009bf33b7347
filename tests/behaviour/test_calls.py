"""What holds for a call in every language, on every backend."""

import json
import os
import time

import nbformat
import pytest
from support import PNG

import kernelexec

SHELL = {"python": "import os; _ = os.system({!r})", "r": "system({!r})"}


def shell(language, command):
    """A cell that runs a shell command, so that one test serves all three languages."""
    return SHELL[language].format(command) if language in SHELL else command


def test_streams_are_apart_and_exact(box, language):
    code = {
        "python": "import sys; print('é\\tout'); print('err', file=sys.stderr)",
        "r": "cat('é\\tout\\n'); message('err')",
        "bash": "printf 'é\\tout\\n'; echo err >&2",
    }
    result = box.run(code[language], language=language)
    assert (result.status, result.stdout, result.stderr, result.error) == ("ok", "é\tout\n", "err\n", None)
    assert result.raise_for_status() is result


def test_a_cell_gives_its_own_exit_code(box, language):
    code = {"python": "raise SystemExit(42)", "r": "quit(status = 42)", "bash": "exit 42"}
    result = box.run(code[language], language=language)
    assert (result.status, result.exit_code, result.state_lost) == ("error", 42, False)
    assert "42" in result.output
    with pytest.raises(kernelexec.CellError):
        result.raise_for_status()


def test_output_before_a_crash_is_kept(box, language):
    code = {
        "python": "import os; print('saved'); os.kill(os.getpid(), 9)",
        "r": "cat('saved\\n'); tools::pskill(Sys.getpid(), 9)",
        "bash": "echo saved; kill -9 $$",
    }
    result = box.run(code[language], language=language)
    assert (result.status, result.exit_code, result.stdout) == ("crashed", 137, "saved\n")
    assert "SIGKILL" in result.output


@pytest.mark.alone
def test_the_deadline_keeps_the_output_and_names_the_line(box, backend, language):
    code = {
        "python": "print('so far', end='')\nimport time\ntime.sleep(60)\nprint('never')",
        "r": "cat('so far')\n\nSys.sleep(60)\ncat('never')",
        "bash": "printf 'so far'\n\nsleep 60\necho never",
    }
    result = box.run(code[language], language=language, timeout=1)
    assert (result.status, result.exit_code, result.stdout) == ("timeout", 124, "so far")
    assert 1000 <= result.duration_ms < 1250
    # The kill does not wait for the line, and on a busy machine Bash under gVisor can be too slow to give it.
    if result.line is not None or (backend, language) != ("gvisor", "bash"):
        assert (result.line, "deadline of 1 seconds, on line 3" in result.output) == (3, True)
    with pytest.raises(kernelexec.CellTimeoutError):
        result.raise_for_status()


def test_output_streams_before_the_cell_ends(box, language):
    arrivals = []
    result = box.run(
        shell(language, "echo one; sleep 0.6; echo two"),
        language=language,
        on_output=lambda chunk: arrivals.append((time.monotonic(), chunk)),
    )
    assert "".join(chunk for _, chunk in arrivals) == result.stdout == "one\ntwo\n"
    assert arrivals[-1][0] - arrivals[0][0] > 0.3
    assert {chunk.kind for _, chunk in arrivals} == {"stdout"}


def test_a_flood_keeps_its_head_and_tail_and_says_what_was_cut(box, language):
    result = box.run(shell(language, "echo first; yes 2>/dev/null | head -c 20000000; echo last"), language=language)
    assert result.truncated
    for text, limit in ((result.stdout, 2_000_100), (result.output, 30_000)):
        assert text.startswith("first\n")
        assert text.endswith("last\n")
        assert len(text) <= limit
    assert "[... 18,000,011 characters cut ...]" in result.stdout


def test_only_new_and_changed_files_come_back(box, language):
    files = {"same.txt": b"same", "dir/changed.bin": b"\0\xff\r\n", "gone.txt": b"x"}
    command = "printf Z | dd of=dir/changed.bin conv=notrunc status=none; cp same.txt /mnt/data/new.csv; rm gone.txt"
    result = box.run(shell(language, command), language=language, files=files)
    assert [(a.name, a.mime_type, a.data) for a in result.attachments] == [
        ("dir/changed.bin", "application/octet-stream", b"Z\xff\r\n"),
        ("new.csv", "text/csv", b"same"),
    ]


def test_a_displayed_picture_is_an_attachment(box, language):
    code = {
        "python": "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()",
        "r": "plot(cars)",
        "bash": "python -c \"from PIL import Image; Image.new('RGB', (9, 9)).save('/run/p.png')\"; display < /run/p.png",
    }
    result = box.run(code[language], language=language)
    (image,) = result.attachments
    assert (image.name, image.mime_type, image.data[:8]) == ("figure-1.png", "image/png", PNG)
    assert result.output == "[image: figure-1.png]\n"
    nbformat.validate(nbformat.v4.new_code_cell(outputs=nbformat.from_dict(result.outputs)), "code_cell", 4)


def test_a_plot_saved_under_tmp_comes_back_and_other_temporary_files_do_not(box):
    result = box.run("png('/tmp/p.png'); plot(1); invisible(dev.off()); writeLines('x', '/tmp/x.txt')", language="r")
    assert [attachment.name for attachment in result.attachments] == ["tmp/p.png"]
    assert "outside the workspace: '/tmp/x.txt' (2 bytes)." in result.output


def test_a_file_left_at_home_is_named_and_scratch_files_are_not(box):
    code = "seq 3 | tee ~/totals.csv ~/.history ~/.cache/x $(mktemp) > /dev/null"
    assert box.run(code, language="bash").output == (
        "[Not attached, as they are outside the workspace: '/home/user/totals.csv' (6 bytes). "
        "Write to /work to hand a file over.]\n"
    )


def test_nothing_passes_from_one_call_to_the_next(box, language):
    places = "/work/a /tmp/a ~/a /dev/shm/a /run/a"
    assert box.run(shell(language, f"touch {places}; (sleep 77 &)"), language=language).stderr == ""
    result = box.run(shell(language, f"ls {places} 2>/dev/null; pgrep -x sleep; true"), language=language)
    assert (result.status, result.stdout) == ("ok", "")


def test_every_call_has_its_own_random_state(box, language):
    code = {
        "python": "import random, tempfile, uuid, numpy\n"
        "print(random.random(), numpy.random.rand(), tempfile.mkdtemp(), uuid.uuid4())",
        "r": "cat(runif(1), tempdir(), basename(tempfile()))",
        "bash": "echo $RANDOM$RANDOM$RANDOM $(mktemp)",
    }
    box.warm(code[language], language=language)
    draws = [box.run(code[language], language=language).raise_for_status().stdout.split() for _ in range(4)]
    assert all(len(set(column)) == 4 for column in zip(*draws, strict=True))


def test_variables_reach_the_cell_as_text(box, language):
    value = "a 'b' \"c\" $(d) `e`\né"
    result = box.run(shell(language, "printenv NOTE"), language=language, env={"NOTE": value})
    assert result.stdout == value + "\n"


@pytest.mark.semantics
def test_crlf_and_a_bom_in_the_code_change_nothing(box, language):
    code = {"python": "x = 1\nprint(x)\n", "r": "x <- 1\nwriteLines(format(x))\n", "bash": "x=1\necho $x\n"}
    assert box.run("\ufeff" + code[language].replace("\n", "\r\n"), language=language).stdout == "1\n"


@pytest.mark.semantics
def test_an_empty_cell_succeeds(box, language):
    result = box.run("\n# nothing\n", language=language)
    assert (result.status, result.output, result.outputs) == ("ok", "", [])


def test_traps_in_the_workspace_are_not_followed(box):
    code = """
        ln -s /etc/passwd link; ln -s /etc dirlink; mkfifo fifo; truncate -s 1T sparse
        mkdir shut; echo secret > shut/file; chmod 000 shut/file shut; touch $'bad\\xff'
    """
    result = box.run(code, language="bash")
    assert [(a.name, a.data) for a in result.attachments] == [("bad%FF", b""), ("shut/file", b"secret\n")]
    assert result.truncated
    assert "'sparse' (1024 GiB)" in result.output


def test_attachments_past_the_limit_are_named(box):
    result = box.run("for n in 1 2 3; do seq $n > $n.txt; done", language="bash", max_attachments=2)
    assert [attachment.name for attachment in result.attachments] == ["1.txt", "2.txt"]
    assert "Attachments left out: '3.txt'" in result.output


def test_a_result_survives_json(box):
    result = box.run("open('a.txt', 'w').write('é'); 1 / 0")
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert list(data) == ["output", "details", "attachments"]
    assert kernelexec.Result.from_dict(data).to_dict() == result.to_dict()
    assert data["details"]["error"]["name"] == "ZeroDivisionError"


def test_map_yields_results_in_order(box):
    cells = [
        "import time; time.sleep(0.3); print(0)",
        *(f"print({n})" for n in range(1, 9)),
        {"code": "echo 9", "language": "bash"},
    ]
    assert [result.stdout for result in box.map(cells)] == [f"{n}\n" for n in range(10)]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"language": "cobol"}, "'python', 'r' or 'bash'"),
        ({"timeout": 601}, "600"),
        ({"timeout": float("nan")}, "timeout"),
        ({"memory": "lots"}, "memory"),
        ({"timout": 5}, "timeout"),
        ({"files": {"../up": b""}}, "relative path"),
        ({"files": {"/etc/passwd": b""}}, "relative path"),
        ({"files": {"a": b"", "a/b": b""}}, "both a file and a folder"),
        ({"files": ["no-such-file"]}, "no-such-file"),
        ({"files": {"big": bytes(2**21)}, "disk": "1MiB"}, "The workspace holds 1 MiB"),
        ({"env": {"A=B": "x"}}, "variable name"),
    ],
)
def test_bad_input_is_refused_with_what_is_allowed(box, options, says):
    with pytest.raises(kernelexec.InputError, match=says):
        box.run("print(1)", **options)


def test_a_cell_can_take_its_own_folder_for_the_workspace(box, language):
    code = {
        "python": "import os, shutil; os.chdir(os.path.dirname(__file__)); os.mkdir('d'); shutil.copy('in', 'd/out')",
        "r": "setwd(dirname(sub('--file=', '', grep('--file=', commandArgs(), value = TRUE)))); dir.create('d'); file.copy('in', 'd/out'); q()",
        "bash": 'cd "$(dirname "$0")"; mkdir d; cp in d/out',
    }
    result = box.run(code[language], language=language, files={"in": b"x"})
    assert [(attachment.name, attachment.data) for attachment in result.attachments] == [("d/out", b"x")]


@pytest.mark.parametrize(
    ("language", "code", "output"),
    [
        ("python", "import os, pathlib; print(*os.listdir(), *pathlib.Path().rglob('*'), *next(os.walk('.'))[2])", "a a a\n"),
        ("python", "import shutil, zipfile; print(*zipfile.ZipFile(shutil.make_archive('/tmp/.o', 'zip')).namelist())", "a\n"),
        ("bash", "grep -rl TODO .; ls -A", "./a\na\n"),
        ("bash", "#!/bin/bash\n(find . -type f) | cat; tar c . | tar t | wc -l; trap -p DEBUG; echo ${-//[hB]}.", "./a\n2\n.\n"),
    ],
)  # fmt: skip
def test_a_cell_does_not_find_its_own_file_among_the_users(box, language, code, output):
    assert box.run(code, language=language, files={"a": "TODO"}).output == output
    with box.session(language=language, files={"a": "TODO"}) as session:
        assert [session.run(code).output for _ in range(2)] == [output] * 2


def test_a_program_stays_executable_on_its_way_in_and_out(box, tmp_path):
    (tmp_path / "job.sh").write_text("echo ran; cp project/job.sh copy.sh; touch plain")
    (tmp_path / "job.sh").chmod(0o700)
    with box.session(language="bash", files={"project": tmp_path}) as session:
        assert session.run("project/job.sh").output == "ran\n"
    result = box.run("project/job.sh", language="bash", files={"project": tmp_path})
    assert [os.access(file.save(tmp_path / "out"), os.X_OK) for file in result.attachments] == [True, False]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "file = open('log', 'w'); file.write('row'); import time; time.sleep(60)"),
        (
            "python",
            "import threading, time; threading.Timer(60, print).start(); f = open('log', 'w'); f.write('row'); time.sleep(60)",
        ),
        (
            "python",
            "f = open('log', 'w'); f.write('row'); import time\nwhile True:\n try: time.sleep(9)\n except BaseException: pass",
        ),
        ("r", "file <- file('log', 'w'); cat('row', file = file); Sys.sleep(60)"),
        ("bash", "trap 'printf row > log' EXIT; sleep 60"),
    ],
)
@pytest.mark.alone
def test_the_deadline_keeps_what_is_in_an_open_file(box, language, code):
    result = box.run(code, language=language, timeout=1)
    assert (result.status, [(a.name, a.data) for a in result.attachments]) == ("timeout", [("log", b"row")])


@pytest.mark.parametrize(
    ("language", "code", "loaded"),
    [
        ("python", "import pandas\nprint(pandas.Series([1, 2]).sum())", "_backend_agg"),
        ("r", "library(dplyr, warn.conflicts = FALSE)\ncat(nrow(tibble(1:3)), '\\n', sep = '')", "readr"),
    ],
)
def test_a_spare_has_preloaded_on_every_runtime_and_leaves_no_trace(local_box, language, code, loaded):
    maps = {
        "python": "open('maps', 'w').write(open('/proc/self/maps').read());",
        "r": "writeLines(readLines('/proc/self/maps'), 'maps')",
    }
    local_box.warm(code, language=language)
    result = local_box.run(f"{code}\n{maps[language]}", language=language)
    (attachment,) = result.attachments
    assert (result.output, loaded.encode() in attachment.data) == ("3\n", True)


def test_map_yields_what_came_before_a_cell_that_cannot_run(box):
    results = box.map(["import time; time.sleep(0.5); 1", "2", {"code": "3", "timeout": 10**6}, "4"])
    assert [next(results).output, next(results).output] == ["1\n", "2\n"]
    with pytest.raises(kernelexec.InputError, match="timeout"):
        next(results)
