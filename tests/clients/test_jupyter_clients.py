import asyncio
import json
from urllib.parse import urlsplit

import jupyter_wire
import pytest

CELLS = [
    "print('a')",
    "import sys; print('b', file=sys.stderr); 6 * 7",
    "from IPython.display import HTML, clear_output; shown = display(HTML('<b>'), display_id='d'); shown.update(HTML('<i>'))",
    "clear_output(wait=True)",
    "1 / 0",
]


def shape(message):
    """All that must be the same: the rest is ids, times and wording."""
    content = {name: value for name, value in message["content"].items() if name not in ("traceback", "engine_info")}
    return message["channel"], message["msg_type"], sorted(message), sorted(message["header"]), content


def conversation(url, token):
    with jupyter_wire.kernel(url, token) as kernel:
        info = kernel.ask("kernel_info_request")[0]["content"]
        told = [sorted(kernel.description), info["language_info"]["name"], info["protocol_version"][0]]
        for code in CELLS:
            reply, published = kernel.execute(code)
            told += [*map(shape, published), shape(reply)]
        reply, published = kernel.execute("print(1); 2", silent=True, user_expressions={"e": "1 + 1"})
        return [*told, *map(shape, published), shape(reply)]


def test_the_messages_are_those_of_a_stock_server(server, tmp_path):
    with jupyter_wire.stock_server(tmp_path) as url:
        assert conversation(server.url, server.token) == conversation(url, "stock")


def test_jupyter_server_uses_it_as_a_gateway(server, tmp_path):
    variables = {"JUPYTER_GATEWAY_URL": server.url, "JUPYTER_GATEWAY_AUTH_TOKEN": server.token}
    with (
        jupyter_wire.stock_server(tmp_path, **variables) as url,
        jupyter_wire.kernel(url, "stock", name="ir") as kernel,
    ):
        _, published = kernel.execute("plot(cars); cat(getwd())")
        assert "image/png" in json.dumps(published)
        assert jupyter_wire.text_in(published) == "/work"
        assert kernel.http.post(f"{kernel.path}/restart").status_code == 200
        assert kernel.execute("1")[0]["content"]["execution_count"] == 1


def test_jupyter_kernel_client_runs_cells(server):
    import jupyter_kernel_client

    client = getattr(jupyter_kernel_client, "JupyterKernelClient", None) or jupyter_kernel_client.KernelClient
    with client(server_url=server.url, token=server.token) as kernel:
        kernel.execute("n = 6")
        reply = kernel.execute("print(n); n * 7")
        assert (reply["status"], reply["execution_count"]) == ("ok", 2)
        assert [output.get("text") or output["data"]["text/plain"] for output in reply["outputs"]] == ["6\n", "42"]
        assert "n" in [variable["name"] for variable in kernel.list_variables()]
        kernel.restart()
        assert kernel.execute("n")["status"] == "error"


@pytest.mark.filterwarnings("ignore")
def test_autogen_runs_cells(server, tmp_path):
    from autogen_core import CancellationToken
    from autogen_core.code_executor import CodeBlock
    from autogen_ext.code_executors.docker_jupyter import DockerJupyterCodeExecutor
    from autogen_ext.code_executors.docker_jupyter._jupyter_server import JupyterConnectionInfo

    async def main():
        place = JupyterConnectionInfo("127.0.0.1", use_https=False, port=urlsplit(server.url).port, token=server.token)
        async with DockerJupyterCodeExecutor(place, output_dir=tmp_path) as executor:
            blocks = [
                CodeBlock(code, "python") for code in ("import matplotlib.pyplot as plt", "print(42); plt.plot([1]);")
            ]
            return await executor.execute_code_blocks(blocks, CancellationToken())

    result = asyncio.run(main())
    assert (result.exit_code, [path.suffix for path in result.output_files]) == (0, [".png"])
    assert "42" in result.output
