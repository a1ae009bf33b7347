"""What the Bash kernel adds to a script."""

import pytest

STATE = "mkdir -p 'a b'; cd 'a b'; text=$'two\\nlines'; list=(1 '2 3'); declare -A map=([k]=v); export OUT=1; unset PAGER; f() { echo \"f $1\"; }"
CHECK = 'echo "${PWD##*/}|$text|${list[1]}|${map[k]}|$(printenv OUT)|${PAGER-unset}|$(f x)"'


@pytest.mark.parametrize(
    ("ending", "code", "stdout"),
    [
        ("set -euo pipefail; false; echo never", 1, ""),
        ("set -u; echo $missing", 1, ""),
        ("exit 9", 9, ""),
        ("trap 'echo \"bye $?\"' EXIT; exit 2", 2, "bye 2\n"),
        ("g() { local text=inner; false; }; set -e; g", 1, ""),
        ("set -x; if then", 2, ""),
    ],
)
def test_the_shell_keeps_its_state_however_a_cell_ends(box, ending, code, stdout):
    with box.session(language="bash") as session:
        result = session.run(f"{STATE}\n{ending}")
        assert (result.exit_code, result.stdout, result.state_lost) == (code, stdout, False)
        for _ in range(2):
            after = session.run(f"false; {CHECK}; exit")
            assert (after.stdout, after.stderr) == ("a b|two\nlines|2 3|v|1|unset|f x\n", "")


def test_a_shell_that_is_replaced_reports_its_lost_state(box):
    with box.session(language="bash") as session:
        assert session.run("x=1; exec true").state_lost
        assert session.run('echo "[$x] $HOME"').stdout == "[] /home/user\n"


def test_a_job_can_be_waited_for_in_a_later_cell(box):
    with box.session(language="bash") as session:
        session.run("(sleep 0.1; exit 5) & job=$!")
        assert session.run('wait "$job"').exit_code == 5


def test_display_helpers_keep_their_place_and_can_update(box):
    code = "echo a; echo '<i>1</i>' | displayHTML id; echo b; echo '<i>2</i>' | displayHTML id; echo junk | display"
    result = box.run(code, language="bash")
    assert result.output.startswith("a\n2\nb\ndisplay: the input is not")


def test_completion_knows_the_shells_state_and_runs_nothing(box):
    with box.session(language="bash") as session:
        session.run("my_function() { :; }; my_variable=1")
        assert session.complete("my_fu")["matches"] == ["my_function"]
        assert session.complete("echo $my_va")["matches"] == ["$my_variable"]
        session.complete("x`touch${IFS}ran`")
        assert session.list_files() == {}


def test_killing_the_process_group_spares_the_kernel(box):
    result = box.run("trap 'trap \"\" TERM; kill 0' EXIT; sleep 50 & echo done", language="bash")
    assert (result.status, result.stdout) == ("ok", "done\n")


@pytest.mark.parametrize(
    ("cell", "stdout", "code"),
    [
        ("trap 'echo cleanup; exit 7' EXIT; echo work", "work\ncleanup\n", 7),
        ("trap 'echo failed' ERR; false", "failed\n", 1),
        ("exec > log.txt 2>&1; echo hidden", "", 0),
        ("exec > >(tee -a log.txt) 2>&1; echo logged", "logged\n", 0),
        ("IFS=,; set -- -a; while getopts a option; do echo $option; done", "a\n", 0),
        ("exec 200>lock 203>lock; echo locked", "locked\n", 0),
    ],
)
def test_what_a_script_sets_up_for_itself_lasts_one_cell(box, cell, stdout, code):
    with box.session(language="bash") as session:
        session.run("kept=1")
        for _ in range(2):
            result = session.run(cell)
            assert (result.stdout, result.exit_code) == (stdout, code)
        assert (
            session.run("false; for word in $(echo a b) $# $kept; do echo $word; done; exit").output == "a\nb\n0\n1\n"
        )


def test_aliases_outlast_the_shell_and_cannot_break_it(box):
    with box.session(language="bash") as session:
        session.run("alias echo='echo said' set=false\nf() { echo 1; }\nexit")
        for _ in range(2):
            assert session.run("f; echo 2; exit").output == "said 1\nsaid 2\n"


def test_hiding_the_cells_file_leaves_no_trace(box):
    result = box.run("f() { echo $LINENO; }\n(f; false) || echo $? $LINENO; set -x; :", language="bash")
    assert (result.stdout, result.stderr) == ("1\n1 2\n", "+ :\n")
    with box.session(language="bash") as session:
        cells = ("# nothing", "(echo a)", "f() { :; }", "f; echo $LINENO; trap -p DEBUG")
        assert [session.run(cell).output for cell in cells] == ["", "a\n", "", "1\n"]


@pytest.mark.parametrize(
    ("env", "cell", "printed"),
    [
        ({"POSIXLY_CORRECT": "1"}, "[[ -o posix ]] && printenv POSIXLY_CORRECT", "1\n"),
        ({"SHELLOPTS": "posix:noglob"}, "[[ -o posix ]] && bash -c 'echo /usr*'", "/usr*\n"),
        ({"BASH_ENV": "/work/rc"}, "echo $((++count))", "42\n"),
    ],
)
def test_the_variables_that_bash_starts_by_are_obeyed(box, env, cell, printed):
    options = {"language": "bash", "env": env, "files": {"rc": "count=41"}}
    assert box.run(cell, **options).output == printed
    with box.session(**options) as session:
        assert session.run(cell).output == printed
        session.run("count=7")
        with session.fork(1)[0] as branch:
            assert (branch.run("echo $count").output, branch.lost) == ("7\n", [])
