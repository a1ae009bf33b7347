import asyncio
import base64
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b import FileType, SandboxQuery
from e2b_code_interpreter import AsyncSandbox, Sandbox
from support import PNG, engine_is_there, eventually, serving


@pytest.fixture(autouse=True)
def pointed(server, point_e2b_at):
    point_e2b_at(server)


@pytest.fixture
def sandbox():
    with Sandbox.create(envs={"GREETING": "hello"}) as created:
        yield created


def test_a_cell_keeps_its_state_and_gives_each_kind_of_output(sandbox):
    first = sandbox.run_code("import sys; x = 6; print('a'); print('b', file=sys.stderr); 'text'")
    assert (first.logs.stdout, first.logs.stderr, first.text, first.execution_count) == (["a\n"], ["b\n"], "text", 1)
    second = sandbox.run_code("x * 7")
    assert (second.text, second.execution_count) == ("42", 2)
    error = sandbox.run_code("y").error
    assert (error.name, error.value) == ("NameError", "name 'y' is not defined")
    assert "line 1" in error.traceback
    assert sandbox.run_code("print('a\\u2028b\\x85')").logs.stdout == ["a\u2028b\x85\n"]
    assert sandbox.run_code("display({'text/latex': 'x'}, raw=True)").results[0].formats() == ["latex"]


def test_all_of_a_long_output_arrives(sandbox):
    logs = sandbox.run_code("for n in range(500_000): print(n)").logs
    assert "".join(logs.stdout) == "".join(f"{n}\n" for n in range(500_000))


@pytest.mark.parametrize(
    ("language", "folder", "variable"),
    [
        ("python", "!pwd", "import os; print(os.environ.get('%s', ''))"),
        ("r", "writeLines(getwd())", "writeLines(Sys.getenv('%s'))"),
        ("bash", "pwd", "sh -c 'echo $%s'"),
    ],
)
def test_a_cell_starts_at_home_and_has_variables_of_its_own(sandbox, language, folder, variable):
    def printed(code, **envs):
        execution = sandbox.run_code(code, language=language, envs=envs)
        assert (execution.error, execution.logs.stderr) == (None, [])
        return "".join(execution.logs.stdout)

    assert printed(variable % "NEW", NEW="it's $1") == "it's $1\n"
    assert printed(variable % "NEW") == "\n"
    assert printed(variable % "GREETING", GREETING="bye") == "bye\n"
    assert printed(variable % "GREETING") == "hello\n"
    assert printed(folder) == "/home/user\n"


def test_a_variable_does_not_outlast_a_cell_that_ends_its_shell(sandbox):
    assert sandbox.run_code("kept=1; exit 3", language="bash", envs={"ONCE": "x"}).error
    assert sandbox.run_code("echo $kept-$ONCE", language="bash").logs.stdout == ["1-\n"]


def test_results_have_data_json_and_pictures(sandbox):
    frame = sandbox.run_code("import pandas as pd; pd.DataFrame({'a': range(20_000), 'b': 'x'})").results[0]
    assert (frame.data, frame.extra) == ({"a": list(range(20_000)), "b": ["x"] * 20_000}, {})
    assert sandbox.run_code("data.frame(a = 1:2)", language="r").results[0].data == {"a": [1, 2]}
    assert sandbox.run_code("import numpy; {'a': [numpy.int64(1)], 2: None}").results[0].json == {"a": [1], "2": None}
    assert sandbox.run_code("[object()]").results[0].json is None
    too_large = sandbox.run_code("pd.DataFrame({'a': range(1_000_001)})")
    assert too_large.results[0].data is None
    assert "max_table_cells" in too_large.logs.stderr[0]
    for ending in ("image", "image.show()", "image.save('a.png')"):
        (shown,) = sandbox.run_code(f"from PIL import Image; image = Image.new('RGB', (2, 2)); {ending}").results
        assert base64.b64decode(shown.png).startswith(PNG)


def test_a_figure_comes_once_with_its_chart(sandbox):
    def chart_of(drawing):
        execution = sandbox.run_code(f"import datetime, matplotlib.pyplot as plt\n{drawing}\nplt.show()")
        (figure,) = execution.results
        assert (execution.error, bool(figure.png), bool(figure.text)) == (None, True, True)
        return figure.chart

    line = chart_of(
        "plt.plot([1, 2], [3, 4], label='up'); plt.title('T'); plt.xlabel('Time (s)'); plt.savefig('a.png')"
    )
    assert (line.type, line.title, line.x_unit, line.elements[0].points) == ("line", "T", "s", [(1, 3), (2, 4)])
    assert [(bar.label, bar.value) for bar in chart_of("plt.bar(['a', 'b'], [1, 2])").elements] == [("a", 1), ("b", 2)]
    assert chart_of("plt.plot([datetime.date(2020, 1, day) for day in (1, 9)], [1, 2])").x_scale == "datetime"
    assert chart_of("plt.pie([1, 3], labels=['a', 'b'])").type == "pie"
    boxes = chart_of("plt.boxplot([[1, 2, 3], [3, 5, 7], [5, 8, 11]], labels=list('abc'), patch_artist=True)")
    assert [(box.label, box.median) for box in boxes.elements] == [("a", 2), ("b", 5), ("c", 8)]
    both = chart_of("_, (a, b) = plt.subplots(2); a.plot([1, 2]); b.scatter([1], [2])")
    assert [chart.type for chart in both.elements] == ["line", "scatter"]


@pytest.mark.parametrize(
    ("language", "setting", "showing"), [("python", "x = %d", "print(x)"), ("bash", "x=%d", "echo $x")]
)
def test_each_context_is_a_kernel_of_its_own(sandbox, language, setting, showing):
    contexts = [sandbox.create_code_context(language=language, cwd=cwd) for cwd in ("/root", "new/folder")]
    assert [context.id for context in sandbox.list_code_contexts()[1:]] == [context.id for context in contexts]
    for number, context in enumerate(contexts):
        sandbox.run_code(setting % number, context=context)
    sandbox.pause()
    sandbox.connect()
    assert [sandbox.run_code(showing, context=context).logs.stdout for context in contexts] == [["0\n"], ["1\n"]]
    sandbox.restart_code_context(contexts[1])
    assert sandbox.run_code(showing, context=contexts[1]).logs.stdout != ["1\n"]
    where = sandbox.run_code("!pwd" if language == "python" else "pwd", context=contexts[1])
    assert where.logs.stdout == ["/home/user/new/folder\n"]
    sandbox.remove_code_context(contexts[0])
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=contexts[0])


def test_a_module_in_the_home_folder_can_be_imported(sandbox):
    sandbox.files.write("helper.py", "n = 7")
    assert sandbox.run_code("import helper; helper.n").text == "7"


def test_a_timeout_interrupts_the_cell_and_keeps_its_state(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("import time; x = 1; time.sleep(60)", timeout=1)
    assert sandbox.run_code("x", timeout=20).text == "1"


def test_a_cell_whose_sandbox_is_killed_says_so(sandbox):
    threading.Timer(1, sandbox.kill).start()
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("import time; time.sleep(60)")
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    with pytest.raises(e2b.SandboxException, match="was not found"):
        sandbox.commands.run("true")


def check_files(sandbox):
    data = os.urandom(3_000_000)
    assert sandbox.files.write("a/b/é f.bin", data).path == "/home/user/a/b/é f.bin"
    assert sandbox.files.read("/home/user/a/b/é f.bin", format="bytes") == data
    sandbox.files.write("/tmp/streamed", io.BytesIO(data), gzip=True)
    assert b"".join(sandbox.files.read("/tmp/streamed", format="stream")) == data
    sandbox.files.write_files([{"path": "a/one", "data": "1"}, {"path": "a/empty", "data": ""}])
    assert [sandbox.files.read(name) for name in ("a/one", "~/a/empty")] == ["1", ""]
    listed = sandbox.files.list("a", depth=2)
    assert [entry.name for entry in listed] == ["b", "é f.bin", "empty", "one"]
    assert (listed[0].type, listed[3].permissions, listed[3].owner, listed[3].size) == (
        FileType.DIR,
        "-rw-r--r--",
        "user",
        1,
    )
    assert (sandbox.files.make_dir("c/d"), sandbox.files.make_dir("c/d")) == (True, False)
    assert sandbox.files.rename("a", "/tmp/moved/a").path == "/tmp/moved/a"
    sandbox.commands.run("ln -s /tmp/moved/a/one link")
    assert (sandbox.files.get_info("link").symlink_target, sandbox.files.read("link")) == ("/tmp/moved/a/one", "1")
    sandbox.files.remove("/tmp/moved")
    assert not sandbox.files.exists("/tmp/moved")
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")
    with pytest.raises(e2b.SandboxException, match=r"read-only|Permission denied"):
        sandbox.files.write("/etc/mine", data)


def check_commands(sandbox):
    done = sandbox.commands.run("echo $GREETING $A; pwd >&2; yes | head -1", envs={"A": "1"}, cwd="/tmp")
    assert (done.stdout, done.stderr) == ("hello 1\ny\n", "/tmp\n")
    assert sandbox.commands.run("seq 1000000").stdout == "".join(f"{n}\n" for n in range(1, 1_000_001))
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.InvalidArgumentException, match="nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    counting = sandbox.commands.run("wc -c </dev/stdin", background=True, stdin=True)
    counting.send_stdin("x" * 1_000_000)
    counting.close_stdin()
    assert counting.wait().stdout == "1000000\n"
    waiting = sandbox.commands.run("read line; echo got $line; sleep 60", background=True, stdin=True)
    waiting.disconnect()
    assert [process.pid for process in sandbox.commands.list()] == [waiting.pid]
    again = sandbox.commands.connect(waiting.pid)
    sandbox.commands.send_stdin(waiting.pid, "it\n")
    assert next(iter(again))[0] == "got it\n"
    assert (waiting.kill(), waiting.kill(), sandbox.commands.list()) == (True, False, [])
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 61", timeout=1)
    assert eventually(lambda: sandbox.commands.run("pgrep -c sleep || true").stdout == "0\n")
    assert sandbox.commands.run("exec > >(sleep 1; cat); echo late").stdout == "late\n"
    sandbox.commands.run("(sleep 1; touch /tmp/survived) >/dev/null 2>&1 &")
    assert eventually(lambda: sandbox.files.exists("/tmp/survived"))


@pytest.mark.parametrize("runtime", ["bubblewrap", "docker", "gvisor"])
def test_files_and_commands_work_while_a_cell_runs(runtime, server, point_e2b_at):
    if runtime != "bubblewrap" and not engine_is_there(runtime):
        pytest.skip(f"no {runtime} engine answers here")
    with serving("--runtime", runtime, token=server.token) as own, ThreadPoolExecutor() as pool:
        point_e2b_at(own)
        with Sandbox.create(envs={"GREETING": "hello"}) as sandbox:
            waits = "import os, time; open('began', 'w')\nwhile not os.path.exists('go'): time.sleep(0.05)\n'went'"
            cell = pool.submit(sandbox.run_code, waits)
            assert eventually(lambda: sandbox.files.exists("began"), 60)
            try:
                check_files(sandbox)
                check_commands(sandbox)
            finally:
                sandbox.files.write("go", "")
            assert cell.result().text == "went"
        assert "Traceback" not in own.log.read_text()


def test_a_signed_url_opens_one_file_for_a_while(sandbox):
    assert httpx.post(sandbox.upload_url("up.txt"), files={"file": b"up"}).status_code == 200
    url = sandbox.download_url("up.txt", use_signature_expiration=60)
    assert httpx.get(url).content == b"up"
    assert httpx.get(url.replace("up.txt", "other")).status_code == 401
    assert httpx.post(url, content=b"changed").status_code == 401
    assert httpx.get(sandbox.download_url("up.txt", use_signature_expiration=-5)).status_code == 401


def test_sandboxes_are_listed_and_end_at_their_timeout():
    made = [Sandbox.create(metadata={"team": "a b&c%20", "n": str(n)}) for n in range(3)]
    pages = Sandbox.list(SandboxQuery(metadata={"team": "a b&c%20"}), limit=2)
    assert [[info.metadata["n"] for info in pages.next_items()] for _ in range(2)] == [["2", "1"], ["0"]]
    assert not pages.has_next
    made[0].set_timeout(1)
    assert eventually(lambda: not made[0].is_running())
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(made[0].sandbox_id)
    assert Sandbox.connect(made[1].sandbox_id, timeout=1000).get_info().end_at.timestamp() > time.time() + 900
    assert [sandbox.kill() for sandbox in made] == [False, True, True]


def test_a_sandbox_can_pause_at_its_timeout_and_resume_on_use():
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.run_code("x = 5")
        sandbox.commands.run("sleep 100", background=True)
        sandbox.set_timeout(0)
        assert eventually(lambda: sandbox.get_info().state == "paused" and not sandbox.pause())
        assert sandbox.run_code("x").text == "5"


def test_snapshots_and_forks_start_as_their_sandbox_was(sandbox):
    sandbox.run_code("import os; x = [1]; open('f', 'w').write('kept')")
    snapshot = sandbox.create_snapshot("mine")
    assert [info.snapshot_id for info in sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    copies = [*sandbox.fork(count=2), Sandbox.create(snapshot.snapshot_id), Sandbox.create("mine")]
    for copy in copies:
        assert (
            copy.run_code("x.append(2); x, open('f').read(), os.environ['GREETING']").text
            == "([1, 2], 'kept', 'hello')"
        )
        copy.kill()
    assert (Sandbox.delete_snapshot(snapshot.snapshot_id), Sandbox.delete_snapshot("mine")) == (True, False)


def test_sandboxes_and_snapshots_outlast_the_server(server, point_e2b_at, tmp_path):
    with serving("--state-dir", tmp_path, token=server.token) as first:
        point_e2b_at(first)
        paused, running = Sandbox.create(metadata={"a": "b"}), Sandbox.create()
        for sandbox in (paused, running):
            sandbox.run_code("x = 5")
        snapshot = running.create_snapshot()
        assert (paused.pause(), paused.pause(), paused.is_running()) == (True, False, False)
    with serving("--state-dir", tmp_path, token=server.token) as second:
        point_e2b_at(second)
        assert [(info.state, info.metadata) for info in Sandbox.list().next_items()] == [
            ("running", {}),
            ("paused", {"a": "b"}),
        ]
        for sandbox in (
            *map(Sandbox.connect, (paused.sandbox_id, running.sandbox_id)),
            Sandbox.create(snapshot.snapshot_id),
        ):
            execution = sandbox.run_code("x")
            assert (execution.text, execution.execution_count) == ("5", 2)


def test_what_is_not_supported_says_so(sandbox):
    refused = {
        "terminals": lambda: sandbox.pty.create(e2b.PtySize(24, 80)),
        "watching": lambda: sandbox.files.watch_dir("."),
        "language 'js'": lambda: sandbox.run_code("1", language="js"),
        "metrics": sandbox.get_metrics,
        "builds none": lambda: Sandbox.create("my-template"),
        "denying": lambda: Sandbox.create(network={"deny_out": ["192.0.2.1"]}),
        "allows memory": lambda: Sandbox.create(memory_mb=100_000),
    }
    for words, attempt in refused.items():
        with pytest.raises(Exception, match=words):
            attempt()


def test_the_async_sdk_streams():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            moments = []
            code = "import time; print(1); time.sleep(1); print(2)"
            await sandbox.run_code(code, on_stdout=lambda _: moments.append(time.monotonic()))
            done = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
            return len(moments), [result.stdout for result in done]

    assert asyncio.run(main()) == (2, [f"{n}\n" for n in range(20)])


def test_many_files_can_be_written_at_once():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            await asyncio.gather(*(sandbox.files.write(f"many/{n}", "x") for n in range(200)))
            return len(await sandbox.files.list("many"))

    assert asyncio.run(main()) == 200


def test_a_command_whose_output_is_not_read_can_be_killed(sandbox):
    flood = sandbox.commands.run("yes", background=True)
    time.sleep(1)
    assert (flood.kill(), sandbox.commands.list()) == (True, [])


def test_what_a_cancelled_cell_has_cost_is_told_with_the_next(sandbox):
    sandbox.run_code("x = 1")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("sum(range(10**11))", timeout=1)
    sandbox.pause()
    assert "every variable" in "".join(sandbox.connect().run_code("1").logs.stderr)


def test_a_top_folder_is_not_emptied_by_a_removal_that_fails(sandbox):
    sandbox.files.write("/tmp/kept", "x")
    with pytest.raises(e2b.SandboxException, match="not permitted"):
        sandbox.files.remove("/tmp")
    assert sandbox.files.exists("/tmp/kept")
