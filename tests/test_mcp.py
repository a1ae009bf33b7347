"""`kernelexec mcp` and the server's /mcp, with the SDK's own client."""

import asyncio
import base64
import fcntl
import os
import re
import sys

import httpx2
import nbformat
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from provider_rules import mcp_result_faults
from support import eventually, processes_with


def over_stdio(*words):
    return StdioServerParameters(
        command=sys.executable, args=["-m", "kernelexec", "mcp", *map(str, words)], env=dict(os.environ)
    )


def over_http(server):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token}"}, timeout=60)
    return streamable_http_client(f"{server.url}/mcp", http_client=http)


@pytest.fixture(params=["stdio", "stdio legacy", "http", "http legacy"])
def client(request, box, tmp_path):
    transport = over_stdio("--out", tmp_path)
    if "http" in request.param:
        transport = over_http(request.getfixturevalue("server"))
    return Client(transport, mode="legacy" if "legacy" in request.param else "auto")


def test_a_client_gets_images_progress_sessions_and_cancellation(client):
    async def main():
        async def call(name="code_interpreter", **arguments):
            result = await client.call_tool(name, arguments, progress_callback=hear)
            assert list(mcp_result_faults(result)) == []
            return result

        async def hear(progress, total, message):
            heard.append(message)

        heard = []
        async with client:
            assert "60 seconds" in (await client.list_tools()).tools[0].description
            plot = await call(code="cat('fitting\\n'); Sys.sleep(1.2); plot(cars)", language="r")
            assert (plot.is_error, plot.content[-1].mime_type, "fitting" in heard) == (
                False,
                "image/png",
                True,
            )

            handle = (await call("start_session")).content[0].text
            await call(code="x = 6", session=handle)
            assert (await call(code="x * 7", session=handle)).content[0].text == "42\n"
            assert (await call(code="x")).is_error
            assert (
                "notebook" in (text := (await call("export_notebook", session=handle)).content[0].text)
                or ".ipynb" in text
            )
            await call("close_session", session=handle)
            assert "was closed" in (await call(code="x", session=handle)).content[0].text
            assert (await call(code="1", session="guess")).is_error

            running = asyncio.create_task(call(code="sleep 67.25", language="bash"))
            assert await asyncio.to_thread(eventually, lambda: processes_with("67.25"))
            running.cancel()
            assert await asyncio.to_thread(eventually, lambda: not processes_with("67.25"))

    asyncio.run(main())


def test_over_stdio_a_timeout_is_marked_and_files_and_notebooks_are_saved(box, tmp_path):
    async def main():
        async with Client(over_stdio("--out", tmp_path, "--min-timeout", "1", "--timeout", "1")) as client:
            session = {"session": (await client.call_tool("start_session")).content[0].text}
            result = await client.call_tool(
                "code_interpreter", session | {"code": "echo 1 > a.txt; sleep 9", "language": "bash"}
            )
            assert (result.is_error, result.content[0].text) == (True, "detection_timeout")
            return (await client.call_tool("export_notebook", session)).content[0].text

    assert len(nbformat.read(re.sub("^Saved ", "", asyncio.run(main())), 4).cells) == 1
    assert (tmp_path / "a.txt").read_text() == "1\n"


def test_it_answers_while_the_image_is_being_built(tmp_path):
    async def main():
        async with Client(over_stdio("--cache-dir", tmp_path, "--no-sessions")) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["code_interpreter"]
            return await client.call_tool("code_interpreter", {"code": "1"})

    with (tmp_path / "images.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A build waits here for as long as the test likes.
        result = asyncio.run(main())
    assert (result.is_error, "being built" in result.content[0].text) == (True, True)


def test_over_http_the_client_can_get_a_calls_files(server):
    async def main():
        async with Client(over_http(server)) as client:
            code = "for n in 1 2 3 4 5 6; do echo $n > $n.txt; done; printf '\\0\\377' > 'a b?.bin'"
            result = await client.call_tool("code_interpreter", {"code": code, "language": "bash"})
            urls = re.findall(r"http://\S+", result.content[-1].text)
            url = next(url for url in urls if url.endswith(".bin"))
            with pytest.raises(MCPError, match="no such file"):
                await client.read_resource(url + "x")
            return url, urls[-1], (await client.read_resource(url)).contents[0]

    url, folder, resource = asyncio.run(main())
    token = {"Authorization": f"Bearer {server.token}"}
    assert base64.b64decode(resource.blob) == httpx2.get(url, headers=token).content == b"\0\377"
    assert len(httpx2.get(folder, headers=token).json()["files"]) == 7
    assert httpx2.get(url).status_code == 401


def test_kept_files_give_way_to_newer_ones_and_expire():
    from kernelexec import Attachment, MissingFileError
    from kernelexec.server.file_store import FileStore

    file = Attachment("a", "text/plain", bytes(9000))
    store = FileStore(seconds=60, quota=25_000)
    first, second, _ = (store.keep([file]) for _ in range(3))
    assert store.get(second, "a") == file
    with pytest.raises(MissingFileError):
        store.get(first, "a")
    store.seconds = 0
    with pytest.raises(MissingFileError, match="kept for 0 seconds"):
        store.get(second, "a")


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_large_pictures_and_text_fit_claude_desktop(server, ending):
    code = f"""
import os; from PIL import Image
for n in range(6): display(Image.frombytes('RGB', (900, 900), os.urandom(900 * 900 * 3)))
print('😀' * 99_999); {ending}"""

    async def main():
        async with Client(over_http(server)) as client:
            return await client.call_tool("code_interpreter", {"code": code})

    result = asyncio.run(main())
    assert list(mcp_result_faults(result)) == []
    assert sum(block.type == "image" for block in result.content) == (0 if ending else 6)
