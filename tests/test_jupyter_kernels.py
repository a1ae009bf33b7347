"""The kernels of `kernelexec install-kernels`, under Jupyter's own tools."""

import jupyter_kernel_test
import nbformat
import papermill
import pytest
from jupyter_client.manager import run_kernel
from support import cli

from kernelexec.config import load_settings
from kernelexec.notebooks.kernel import _no_deadline


@pytest.fixture(scope="module", autouse=True)
def _installed(box, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("jupyter")
    cli("install-kernels", "--prefix", prefix, "--env", "PRICE=$HOME 5").check_returncode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(prefix / "share/jupyter"))
        patch.setenv("XDG_STATE_HOME", str(prefix))
        yield


class TestPython(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kernelexec-python", "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('x', file=sys.stderr)"
    code_generate_error = "1 / 0"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    code_execute_result = ({"code": "6 * 7", "result": "42"},)
    code_display_data = ({"code": "from IPython.display import HTML; display(HTML('<b>x</b>'))", "mime": "text/html"},)
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestR(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kernelexec-r", "R", ".r"
    code_hello_world = "cat('hello, world')"
    code_stderr = "message('x')"
    code_generate_error = "stop('x')"
    completion_samples = ({"text": "zapsm", "matches": {"zapsmall"}},)
    code_display_data = ({"code": "plot(1)", "mime": "image/png"},)
    code_inspect_sample = "mean"
    code_clear_output = "IRdisplay::clear_output()"


class TestBash(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kernelexec-bash", "bash", ".sh"
    code_hello_world = "echo 'hello, world'"
    code_stderr = "echo x >&2"
    code_generate_error = "false"
    code_inspect_sample = "printf"
    completion_samples = ({"text": "sha256", "matches": {"sha256sum"}},)
    code_display_data = ({"code": "echo '<b>x</b>' | displayHTML", "mime": "text/html"},)


def test_papermill_runs_sandboxed(tmp_path):
    cells = [nbformat.v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]})]
    cells.append(nbformat.v4.new_code_cell("import os; print(n, os.getcwd(), os.environ['PRICE'])"))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    done = papermill.execute_notebook(
        tmp_path / "in.ipynb", None, {"n": 7}, kernel_name="kernelexec-python", language="python"
    )
    assert done.cells[-1].outputs[0].text == "7 /work $HOME 5\n"


def test_jupyters_interrupt_stops_the_cell_and_keeps_the_state_and_the_files(tmp_path):
    with run_kernel(kernel_name="kernelexec-python", cwd=tmp_path) as client:

        def interrupt(message):
            if message["content"].get("text") == "go\n":
                client.parent.interrupt_kernel()

        reply = client.execute_interactive(
            "x = 1; open('so-far', 'w').write('1'); print('go'); import time; time.sleep(60)",
            output_hook=interrupt,
            timeout=30,
            stop_on_error=False,
        )
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert (tmp_path / "kernelexec-output/so-far").read_text() == "1"
        assert client.execute_interactive("assert x == 1", timeout=30)["content"]["status"] == "ok"


def printed(client, code):
    messages = []
    client.execute_interactive(code, output_hook=messages.append, timeout=60, stop_on_error=False)
    contents = [message["content"] for message in messages]
    return "".join(content.get("text") or "".join(content.get("traceback", ())) for content in contents)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_kernel_saves_its_files_and_has_them_after_a_restart(tmp_path, is_killed):
    (tmp_path / "beside.csv").touch()
    with run_kernel(kernel_name="kernelexec-python", cwd=tmp_path) as client:
        assert "--workdir" in printed(client, "open('beside.csv')")
        assert "Saved 'kernelexec-output/a'" in printed(client, "!echo 1 > a; touch gone")
        assert printed(client, "!echo 2 >> a; rm gone") == ""
        client.parent.restart_kernel(now=is_killed)
        client.wait_for_ready(60)
        assert printed(client, "!ls; cat a; echo 3 >> a") == "a\n1\n2\n"
    assert sorted(path.name for path in tmp_path.glob("kernelexec-output/*")) == ["a"]
    assert (tmp_path / "kernelexec-output/a").read_text() == "1\n2\n3\n"


def test_with_workdir_a_kernel_works_in_the_folder_that_it_starts_in(tmp_path, monkeypatch):
    cli("install-kernels", "--prefix", tmp_path, "--workdir").check_returncode()
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share/jupyter"))
    (folder := tmp_path / "notebooks").mkdir()
    (folder / "in").write_text("data")
    with run_kernel(kernel_name="kernelexec-bash", cwd=folder) as client:
        assert printed(client, "tee out < in") == "data"
    assert sorted(path.name for path in folder.iterdir()) == ["in", "out"]


@pytest.mark.parametrize(("given", "seconds"), [({}, 365 * 86400), ({"timeout": 7}, 7), ({"max_timeout": 99}, 99)])
def test_a_kernels_cell_has_only_the_limit_that_was_set(given, seconds):
    assert load_settings(**given | _no_deadline(load_settings(**given))).budget(session=True) == seconds
