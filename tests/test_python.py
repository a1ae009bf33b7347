"""What a notebook adds to a Python script."""

import io

import pytest
from PIL import Image
from support import run_in_image

from kernelexec.common.names import cell_file_name

PLOT = "import matplotlib.pyplot as plt\n"


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("x = 2\nx * 21", "42\n"),
        ("'é' * 2;", ""),
        ("None", ""),
        ("!echo shell", "shell\n"),
        ("name = 'x'\nlines = !echo {name}\nprint(lines)", "['x']\n"),
        ("%%bash\necho cell magic", "cell magic\n"),
        ("%%capture caught\nprint('hidden')", ""),
        ("%%time\nprint('timed')", None),
        ("%matplotlib inline\nprint('fine')", "fine\n"),
        ("    print('indented')", "indented\n"),
        ("display(1, 'two')", "1\n'two'\n"),
        ("from IPython.display import Markdown; Markdown('**bold**')", "**bold**\n"),
        (
            "from IPython.display import HTML; HTML('<script>x()</script><b>hi</b>')",
            "hi\n[figure: figure-1.html]\n",
        ),
        ("print('\\x1b[31mred\\x1b[0m\\x1b]0;title\\x07')", "red\n"),
        (
            "import sys; print('a', end=''); print('b', end='', file=sys.stderr); display('c'); print('d')",
            "ab\n'c'\nd\n",
        ),
    ],
)
def test_notebook_features_work(box, code, output):
    result = box.run(code)
    assert result.status == "ok", result.output
    assert result.output == output or (output is None and result.output.startswith("timed\nCPU times"))


def test_the_kernel_is_a_real_ipykernel(box):
    assert (
        box.run("import ipykernel.ipkernel as k; isinstance(get_ipython().kernel, k.IPythonKernel)").output == "True\n"
    )


def test_an_error_inside_a_cell_magic_fails_the_cell(box):
    for magic in ("time", "capture"):
        result = box.run(f"%%{magic}\nraise KeyError('inside')")
        assert (result.status, result.error.name) == ("error", "KeyError")


def test_a_traceback_has_the_users_own_line_numbers(box):
    result = box.run("\n\n%env A=1\nimport asyncio\nawait asyncio.sleep(0)\nraise KeyError('k')")
    assert result.error.traceback.splitlines() == [
        "Traceback (most recent call last):",
        f'  File "/work/{cell_file_name(result.code, 1, ".py")}", line 6, in <module>',
        "    raise KeyError('k')",
        "KeyError: 'k'",
    ]


def test_clear_output_and_updates_apply_to_outputs(box):
    code = """
from IPython.display import clear_output
print('old'); clear_output(wait=True)
handle = display('first', display_id=True); print('kept'); handle.update('second')
clear_output(wait=True)
"""
    result = box.run(code)
    assert (result.output, result.stdout) == ("'second'\nkept\n", "old\nkept\n")


def test_thousands_of_displays_all_arrive_in_order(box):
    result = box.run("for n in range(3000): print(-n); display(n)", max_output_chars=10**6)
    assert result.output == "".join(f"{-n}\n{n}\n" for n in range(3000))


def test_a_display_just_before_a_crash_is_kept(box):
    assert (
        box.run("import os; display('x' * 500_000); os._exit(1)").outputs[0]["data"]["text/plain"].count("x") == 500_000
    )


def test_a_display_past_the_size_limit_is_announced(box):
    result = box.run("display({'text/plain': 'x' * 40_000_000}, raw=True); print('after')")
    assert (result.status, result.stdout, result.truncated) == ("ok", "after\n", True)
    assert "left out for its size" in result.output


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("plt.plot([1, 2])", ["figure-1.png"]),
        ("plt.plot([1, 2]); plt.savefig('a.png')", ["a.png"]),
        ("plt.plot([1, 2]); plt.savefig('a', dpi=50); plt.show()", ["a.png"]),
        ("plt.plot([1, 2]); plt.savefig('a.jpg'); plt.show()", ["a.jpg"]),
        ("plt.plot([1, 2]); plt.show(); plt.savefig('a.png')", ["a.png"]),
        ("plt.plot([1, 2]); plt.savefig('/tmp/a.png'); plt.show()", ["tmp/a.png"]),
        (
            "plt.plot([1, 2]); plt.savefig('a.png'); plt.title('changed'); plt.show()",
            ["figure-1.png", "a.png"],
        ),
        ("fig, ax = plt.subplots(); ax.plot([1]); fig", ["figure-1.png"]),
        (
            "plt.plot([1]); plt.savefig('a.png'); plt.plot([2, 3]); plt.draw(); plt.pause(interval=0.01); plt.show()",
            ["figure-1.png", "a.png"],
        ),
        ("plt.plot([1, 2]); plt.show(); plt.gcf().savefig('a.png')", ["a.png"]),
        (
            "plt.plot([1]); plt.show(); plt.figtext(0.5, 0.5, 'hi'); plt.savefig('a.png')",
            ["figure-1.png", "a.png"],
        ),
        ("plt.plot([1]); display(plt.gcf()); plt.show()", ["figure-1.png"]),
        ("import io; plt.plot([1]); plt.savefig(io.BytesIO()); plt.show()", ["figure-1.png"]),
        ("fig, ax = plt.subplots(); ax.plot([1]); fig.show()", ["figure-1.png"]),
        ("for _ in 1, 2: plt.plot([1, 2]); plt.show()", ["figure-1.png", "figure-2.png"]),
        ("plt.plot([1, 2]); plt.close(); plt.figure()", []),
        ("plt.plot([1]); plt.savefig('a.png'); import IPython.display as d; d.Image('a.png')", ["a.png"]),
        ("plt.switch_backend('TkAgg'); plt.plot([1]); plt.show()", ["figure-1.png"]),
        ("plt.switch_backend('svg'); plt.plot([1]); plt.show()", ["figure-1.png"]),
        ("from PIL import Image; Image.new('RGB', (5, 5)).show()", ["figure-1.png"]),
        ("from PIL import Image; i = Image.effect_noise((50, 50), 9); i.save('i.png'); i", ["i.png"]),
    ],
)
def test_each_picture_comes_once(box, code, names):
    box.warm(PLOT)
    result = box.run(PLOT + code)
    assert ([image.name for image in result.images], result.stderr, result.status) == (names, "", "ok")
    for image in result.images:
        Image.open(io.BytesIO(image.data)).verify()


def test_a_backend_chosen_before_pyplot_is_loaded_works(box):
    with type(box)(spares=0) as cold:
        assert len(cold.run(f"import matplotlib; matplotlib.use('QtAgg')\n{PLOT}plt.plot([1]); plt.show()").images) == 1


def test_any_named_font_draws_cjk_without_a_warning(box):
    code = (
        PLOT
        + "plt.rcParams['font.sans-serif'] = ['SimHei']; plt.title('气温', family='Nope'); plt.xlabel('−1 기온'); plt.show()"
    )
    result = box.run(code)
    assert (len(result.images), result.stderr) == (1, "")


@pytest.mark.parametrize("ending", ["fig.show()", "fig", "fig.show(renderer='browser')"])
def test_a_plotly_figure_is_an_attachment_and_not_a_script_in_output(box, ending):
    result = box.run(f"import plotly.express as px; fig = px.bar(x=['</script>'], y=[1])\n{ending}")
    assert result.output == "[figure: figure-1.html]\n"
    assert "application/vnd.plotly.v1+json" in result.outputs[0]["data"]
    assert b"Plotly.newPlot" in result.attachments[0].data


def test_the_line_is_found_inside_c_code_too(box):
    assert box.run("import re\nsum(range(10**12))", timeout=0.5).line == 2


def test_the_deadline_covers_exit_handlers_and_threads(box):
    assert box.run("import threading; threading.Timer(60, print).start()", timeout=0.5).status == "timeout"


def test_a_variable_that_python_reads_at_its_start_takes_effect(box):
    hashes = {box.run("print(hash('a'))", env={"PYTHONHASHSEED": "1"}).stdout for _ in range(2)}
    assert hashes == {box.run("python -c \"print(hash('a'))\"", language="bash", env={"PYTHONHASHSEED": "1"}).stdout}


def test_a_session_recovers_its_closed_streams_and_keeps_its_loop(box):
    with box.session() as session:
        session.run(
            "import asyncio, sys; task = asyncio.ensure_future(asyncio.sleep(0.01, 5)); await asyncio.sleep(0); sys.stdout.close()"
        )
        assert session.run("print(await task); 6").output == "5\n6\n"
        assert session.run("_ + 1").output == "7\n"


@pytest.mark.parametrize(
    "cell",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = open('o', 'w')",
        "os.dup2(os.open('o', 65), 1)",
        "exit()",
    ],
)
def test_a_redirection_lasts_one_cell(box, cell):
    with box.session() as session:
        for _ in range(3):
            assert (
                session.run(f"import io, os, sys; print('seen', repr(sys.stdin.read())); {cell};").output == "seen ''\n"
            )


def test_a_long_session_does_not_fill_up_with_its_own_cells(box):
    with box.session() as session:
        assert {session.run("#" * 8_000_000).status for _ in range(20)} == {"ok"}


def test_a_cursor_out_of_range_is_refused_and_costs_no_state(box):
    with box.session() as session:
        session.run("answer = 1")
        with pytest.raises(ValueError, match="cursor"):
            session.complete("ans", 4)
        assert session.complete("ans")["matches"] == ["answer"]


@pytest.mark.parametrize(
    ("cells", "output"),
    [
        (["%pushd /tmp", "%popd", "%pwd"], "'/work'\n"),
        (["%cd /tmp", "%cd -"], "/work\n"),
        (["1", "2", "3", "_, __, ___, _1, Out[2], In[-2], _i"], "(3, 2, 1, 1, 2, '3', '3')\n"),
        (["_ = 'mine'", "1", "_"], "'mine'\n"),
        (["a = 1", "b = 2", "%history -n"], "   1: a = 1\n   2: b = 2\n   3: %history -n\n"),
        (["get_ipython().ast_node_interactivity = 'all'", "1\nx = 2\nfor n in 3, 4: n"], "1\n3\n4\n"),
        (["from IPython import InteractiveShell as S; S.ast_node_interactivity = 'all'", "1\n2"], "1\n2\n"),
        (["%config InteractiveShell.ast_node_interactivity = 'last_expr_or_assign'", "1\nx = 2"], "2\n"),
        (["%config InteractiveShell.ast_node_interactivity = 'none'", "1"], ""),
        (
            [
                "on = get_ipython().events.register\non('pre_run_cell', lambda info: print(info.raw_cell))\n"
                "on('post_run_cell', lambda result: print(result.success, result.result))",
                "6 * 7",
            ],
            "6 * 7\n42\nTrue 42\n",
        ),
        (["x = 1", "%reset -f", "%cd -q /tmp", "'x' in globals()"], "False\n"),
    ],
)
def test_what_notebooks_expect_of_ipython_works(box, cells, output):
    with box.session() as session:
        results = [session.run(cell).raise_for_status() for cell in cells]
    assert results[-1].output == output


@pytest.mark.parametrize("cell", ["%debug", "%%debug\nx = 1", "%pdb on", "%load a.py", "%edit", "%gui qt"])
def test_a_magic_that_cannot_work_says_so(box, cell):
    result = box.run(cell)
    assert "cannot work here" in result.output
    assert result.status == ("ok" if cell.startswith(("%pdb", "%gui")) else "error")


@pytest.mark.parametrize("module", ["auto", "notebook", "autonotebook"])
def test_every_tqdm_bar_is_a_plain_one(box, module):
    result = box.run(f"from tqdm.{module} import tqdm, trange\nfor _ in tqdm([1]), trange(2): list(_)")
    assert [line[:5] for line in result.output.splitlines() if line] == ["100%|"] * 2


def test_a_figure_that_is_open_at_the_deadline_is_kept(box):
    box.warm(PLOT)
    result = box.run(PLOT + "plt.figure(figsize=(1, 1)).text(0, 0, 'a'); import time; time.sleep(60)", timeout=0.5)
    assert (result.status, len(result.images)) == ("timeout", 1)


def test_a_tools_value_can_be_awaited_in_a_later_cell(box):
    with box.session(tools={"price": lambda: 2.5}) as session:
        session.run("cost = price(); costs = [price()]")
        assert session.run("await cost, [await each for each in costs]").output == "(2.5, [2.5])\n"


def test_a_file_in_tmp_with_a_chosen_name_is_told_of(box):
    output = box.run(
        "for name in ('tmp_results', 'file1', 'filed'): open(f'/tmp/{name}', 'w').write('x' * 9999)"
    ).output
    assert all(name in output for name in ("tmp_results", "file1", "filed"))


GRADERS_GUARD = """
import builtins, os, shutil, subprocess
for name in "kill system putenv remove rmdir fork rename truncate replace unlink chmod getcwd chdir listdir".split():
    setattr(os, name, None)
builtins.exit = builtins.quit = builtins.open = shutil.rmtree = subprocess.Popen = None
"""


def test_a_cell_that_disables_os_leaves_the_kernel_working(box):
    result = box.run(f"{GRADERS_GUARD}print(input())", stdin="in", script=True)
    assert (result.status, result.output) == ("ok", "in\n")
    assert "ZeroDivisionError" in box.run(f"{GRADERS_GUARD}1 / 0", script=True).stderr
    with box.session() as session:
        session.run(GRADERS_GUARD, stdin="x").raise_for_status()
        assert session.run("print(os.unlink)").output == "None\n"


def test_a_script_prints_a_wide_frame_as_python_does(box, tmp_path):
    code = "import pandas\nfor columns in (8, 15, 30): print(pandas.DataFrame([range(10**6, 10**6 + columns)]))"
    tmp_path.chmod(0o777)
    assert box.run(code, script=True).stdout == run_in_image(["python", "-c", code], tmp_path).stdout != ""
