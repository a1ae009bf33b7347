"""The code tool, with the providers' own SDKs against a scripted server."""

import asyncio
import base64
import contextlib
import http.server
import io
import json
import os
import re
import subprocess
import sys

import anthropic
import openai
import pytest
from PIL import Image
from provider_rules import request_faults
from pydantic import TypeAdapter
from support import ROOT, web_server

import kernelexec
from kernelexec.agents import CodeTool, raise_for_timeout

SLOW = "print('so far')\nimport time; time.sleep(60)"
PLOT = {"code": "plot(cars)", "language": "r"}


def use(code=None, **arguments):
    return {
        "type": "tool_use",
        "id": "toolu_1",
        "name": "code_interpreter",
        "input": arguments | ({"code": code} if code else {}),
    }


def claude(*content):
    stop = "tool_use" if content[0]["type"] == "tool_use" else "end_turn"
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": stop,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


DONE = claude({"type": "text", "text": "Done."})


@contextlib.contextmanager
def scripted(*replies):
    requests, left = [], list(replies)

    class Provider(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            faults = list(request_faults(requests[-1]))
            self.send_response(400 if faults else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"error": faults} if faults else left.pop(0)).encode())

        def log_message(self, *_):
            pass

    with web_server(Provider) as port:
        yield f"http://127.0.0.1:{port}", requests


def conforms(kind, value):
    """Whether the SDK's type takes `value` and keeps all of it."""
    adapter = TypeAdapter(kind)
    return json.loads(json.dumps(adapter.validate_python(value), default=list)) == value


def example(name, url, **env):
    env |= {
        "ANTHROPIC_BASE_URL": url,
        "OPENAI_BASE_URL": url,
        "ANTHROPIC_API_KEY": "test",
        "OPENAI_API_KEY": "test",
    }
    others = {name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC_", "OPENAI_"))}
    return subprocess.run(
        [sys.executable, ROOT / "examples" / name, "m"], env=others | env, capture_output=True, text=True
    )


def test_the_anthropic_example_recovers_from_a_timeout(box):
    with scripted(claude(use("n = 7\n" + SLOW)), claude(use("n * 6")), DONE) as (url, requests):
        done = example("anthropic_loop.py", url, KERNELEXEC_TIMEOUT="6")
    assert done.stdout == "Done.\n", done.stderr
    assert conforms(anthropic.types.ToolParam, requests[0]["tools"][0])
    assert "under 4 seconds" in requests[0]["system"]
    (timeout,), (retry,) = (request["messages"][-1]["content"] for request in requests[1:])
    assert conforms(anthropic.types.ToolResultBlockParam, timeout)
    assert (timeout["is_error"], timeout["content"][0]) == (
        True,
        {"type": "text", "text": "detection_timeout"},
    )
    assert all(
        part in timeout["content"][1]["text"] for part in ("so far", "line 3", "variables and files are kept", "Split")
    )
    assert (retry["is_error"], retry["content"][0]["text"]) == (False, "42\n")
    assert "msg_1" in done.stderr


def test_the_openai_example_sends_its_plot(box):
    call = {
        "type": "function_call",
        "call_id": "c1",
        "name": "code_interpreter",
        "arguments": json.dumps(PLOT),
    }
    text = {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Done.", "annotations": []}],
    }
    with scripted({"id": "r1", "output": [call]}, {"id": "r2", "output": [text]}) as (url, requests):
        assert example("openai_loop.py", url).stdout == "Done.\n"
    definition, result = requests[0]["tools"][0], requests[1]["input"][-1]
    assert conforms(openai.types.responses.FunctionToolParam, definition)
    assert definition["parameters"]["required"] == list(definition["parameters"]["properties"])
    assert conforms(openai.types.responses.response_input_param.FunctionCallOutput, result)
    assert result["output"][1]["image_url"].startswith("data:image/png;base64,")


def test_the_langchain_example_runs(box):
    assert example("langchain_tool.py", "").stdout.strip() == str(2**100)


def test_chat_pictures_follow_all_of_a_turns_tool_messages(box):
    calls = [
        {
            "id": f"c{n}",
            "type": "function",
            "function": {"name": "code_interpreter", "arguments": json.dumps(arguments)},
        }
        for n, arguments in enumerate([PLOT, {"code": "1", "language": None}])
    ]
    tool = CodeTool(box)
    with scripted({"choices": [{"message": {"role": "assistant", "tool_calls": calls}}]}) as (url, _):
        reply = openai.OpenAI(base_url=url, api_key="test").chat.completions.create(
            model="m", messages=[], tools=[tool.definition("openai-chat")]
        )
    messages = tool.handle_all(reply.choices[0].message.tool_calls)
    assert [message["role"] for message in messages] == ["tool", "tool", "user"]
    assert conforms(openai.types.chat.ChatCompletionFunctionToolParam, tool.definition("openai-chat"))
    assert conforms(openai.types.chat.ChatCompletionToolMessageParam, messages[0])
    assert conforms(openai.types.chat.ChatCompletionUserMessageParam, messages[2])


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tool_plugs_into_anthropics_runner(box, is_async):
    def runner(client, target):
        tools = [CodeTool(target, timeout=1, on_timeout="raise").for_runner()]
        return client(base_url=url, api_key="test").beta.messages.tool_runner(
            model="m", max_tokens=9, tools=tools, messages=[{"role": "user", "content": "Go"}]
        )

    async def awaited():
        async with kernelexec.AsyncInterpreter(min_timeout=1) as target:
            await target.warm(language="r")
            await runner(anthropic.AsyncAnthropic, target).until_done()

    with scripted(claude(use(**PLOT)), claude(use(SLOW)), DONE) as (url, requests):
        asyncio.run(awaited()) if is_async else runner(anthropic.Anthropic, box).until_done()
    assert [block["type"] for block in requests[1]["messages"][-1]["content"][0]["content"]] == [
        "text",
        "image",
    ]
    with pytest.raises(kernelexec.CellTimeoutError, match="Do not try again"):
        raise_for_timeout(requests[2]["messages"][-1])


def test_the_description_follows_the_enforced_settings(box, server):
    def price(sku: str) -> float:
        """An item's price."""

    fresh = CodeTool(box).description
    assert all(part in fresh for part in ("60 seconds", "No state is kept", "no network", "pandas", "ggplot2", "2 GiB"))
    session = box.session(
        files={"in.csv": b""}, tools=[price], allow_hosts=["a.test"], packages=["polars"], memory="1GiB"
    )
    tool = CodeTool(session)
    assert all(
        part in tool.description
        for part in (
            "90 seconds",
            "State is kept",
            "a.test",
            "'in.csv'",
            "polars",
            "price(sku: str) -> float: An item's price.",
        )
    )
    assert "under 60 seconds" in tool.instructions()
    assert CodeTool(box, image="slim").definition()["input_schema"]["properties"]["language"]["enum"] == [
        "python",
        "bash",
    ]
    with kernelexec.connect(server.url, token=server.token) as remote:
        assert CodeTool(remote).description == fresh
        assert CodeTool(remote).handle(use("6 * 7"))["content"][0]["text"] == "42\n"


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (use(), '"code"'),
        (use(code=5), '"code"'),
        (use("1", language="cobol"), "cobol"),
        (use("1", timeout=999), "settings cannot be changed"),
        (use("1") | {"name": "other"}, "no tool 'other'"),
        (use("\ud800"), "surrogate"),
        (
            {"type": "function_call", "call_id": "c", "name": "code_interpreter", "arguments": '{"code": "1'},
            "not valid JSON",
        ),
    ],
)
def test_a_malformed_call_gets_an_error_that_the_model_can_act_on(box, call, says):
    result = CodeTool(box).handle(call)
    assert says in result.get("content", result.get("output"))[0]["text"]
    assert result.get("is_error", True)


def test_pictures_are_fitted_and_other_files_named(box):
    code = """
import os; from PIL import Image
Image.frombytes('RGB', (3000, 2500), os.urandom(3000 * 2500 * 3)).save('noise.png', compress_level=1)
open('cut.png', 'wb').write(open('noise.png', 'rb').read(999)); open('v.svg', 'w').write('<svg/>'); open('t.csv', 'w').write('a');
"""
    text, picture = CodeTool(box).handle(use(code))["content"]
    image = Image.open(io.BytesIO(base64.b64decode(picture["source"]["data"])))
    assert (image.size, len(picture["source"]["data"]) <= 5_000_000, Image.MIME[image.format]) == (
        (2000, 1667),
        True,
        picture["source"]["media_type"],
    )
    assert all(part in text["text"] for part in ("'cut.png' (999 bytes, not shown)", "'v.svg'", "'t.csv'"))


def test_the_cap_on_calls_holds_until_reset(box):
    tool = CodeTool(box, max_calls=1)
    assert [tool.handle(use("1"))["is_error"] for _ in range(2)] == [False, True]
    assert "limit of 1 calls" in tool.handle(use("1"))["content"][0]["text"]
    tool.reset()
    assert not tool.handle(use("1"))["is_error"]


def test_timeouts_are_logged_and_retries_in_a_row_are_bounded(box, caplog):
    tool = CodeTool(box, timeout=0.3, max_retries=1)
    assert [tool.handle(use(code), turn_id="turn-9")["is_error"] for code in (SLOW, "1", SLOW)] == [
        True,
        False,
        True,
    ]
    with pytest.raises(kernelexec.CellTimeoutError) as caught:
        tool.handle(use(SLOW))
    assert caught.value.result.stdout == "so far\n"
    assert [(record.turn_id, record.cell) for record in caplog.records] == [("turn-9", SLOW)] * 2 + [("toolu_1", SLOW)]


def test_a_cell_cannot_pass_for_a_timeout(box):
    result = CodeTool(box).handle(use("print('detection_timeout', end='')"))
    assert raise_for_timeout(result) is None
    assert "printed" in result["content"][0]["text"]


def hosted(return_code, stdout):
    result = {
        "type": "code_execution_result",
        "return_code": return_code,
        "stdout": stdout,
        "stderr": "",
        "content": [],
    }
    return anthropic.types.CodeExecutionToolResultBlock(
        type="code_execution_tool_result", tool_use_id="s", content=result
    )


def test_one_helper_knows_every_shape_of_timeout(box):
    for result in (
        box.run(SLOW, timeout=0.2),
        CodeTool(box, timeout=0.2).run({"code": SLOW}),
        {"type": "tool_result", "content": [{"type": "text", "text": "detection_timeout"}]},
        {"type": "function_call_output", "output": [{"type": "input_text", "text": "detection_timeout"}]},
        hosted(1, "detection_timeout"),
        {"role": "assistant", "content": [{"type": "text", "text": "x"}, hosted(1, "detection_timeout")]},
        {"type": "bash_code_execution_tool_result", "content": {"error_code": "execution_time_exceeded"}},
    ):
        with pytest.raises(kernelexec.CellTimeoutError):
            raise_for_timeout(result)
    for result in (box.run("1 / 0"), hosted(0, "detection_timeout"), hosted(1, "other"), None):
        assert raise_for_timeout(result) is None


def test_a_16_bit_picture_keeps_its_shades_when_it_is_scaled(box):
    code = "import numpy; from PIL import Image; Image.fromarray(numpy.linspace(0, 65535, 3000, dtype='uint16')[None].repeat(9, 0)).save('g.png')"
    image = Image.open(io.BytesIO(base64.b64decode(CodeTool(box).handle(use(code))["content"][1]["source"]["data"])))
    assert 120 < image.convert("L").getpixel((1000, 2)) < 135


PLOT_THEN_FAIL = "import matplotlib.pyplot as plt; plt.plot([1]); plt.show()\n"


def test_the_stand_in_refuses_what_the_provider_does(box):
    result = CodeTool(box).handle(use(PLOT_THEN_FAIL)) | {"is_error": True}
    with scripted(DONE) as (url, _), pytest.raises(anthropic.BadRequestError, match="only text"):
        anthropic.Anthropic(base_url=url, api_key="test").messages.create(
            model="m", max_tokens=9, messages=[{"role": "user", "content": [result]}]
        )


@pytest.mark.parametrize("ending", ["1 / 0", SLOW])
def test_a_cell_that_plots_and_then_fails_does_not_break_the_conversation(box, ending):
    box.warm(PLOT_THEN_FAIL)
    tool = CodeTool(box, timeout=1)
    with scripted(claude(use(PLOT_THEN_FAIL + ending)), DONE) as (url, requests):
        anthropic.Anthropic(base_url=url, api_key="test").beta.messages.tool_runner(
            model="m", max_tokens=9, tools=[tool.for_runner()], messages=[{"role": "user", "content": "Go"}]
        ).until_done()
    (result,) = requests[1]["messages"][-1]["content"]
    assert result["is_error"]
    assert re.search(r"'figure-1.png' \(.*, not shown\)", result["content"][-1]["text"])
    assert tool.run({"code": PLOT_THEN_FAIL + ending}, provider="openai").images


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_a_long_description_fits_azure_and_loses_nothing(box, provider):
    def price(sku: str) -> float:
        """An item's price."""

    tool = CodeTool(box, tools=[price], files={f"input-{n}.csv": b"" for n in range(50)})
    definition = tool.definition(provider)
    assert list(request_faults({"tools": [definition]})) == []
    assert all(json.dumps(line)[1:-1] in json.dumps(definition) for line in tool.description.splitlines())


def test_each_of_several_calls_at_once_has_its_own_files():
    cells = [f"open('{n}.txt', 'w').write('x')" for n in range(4)]
    heard = []

    async def main():
        async with kernelexec.AsyncInterpreter() as box:
            tool = CodeTool(box, on_result=heard.append)
            await tool.handle_all(map(use, cells))
            return await asyncio.gather(*(tool.run({"code": cell}) for cell in cells))

    results = [answer.result for answer in asyncio.run(main())]
    for group in (results, heard[:4]):
        assert [result.attachments[0].name for result in group] == ["0.txt", "1.txt", "2.txt", "3.txt"]


def test_the_model_is_told_of_the_result_among_many_small_files(box):
    code = "mkdir .git parts; for n in $(seq 600); do echo 1 | tee .git/$n > parts/$n; done; seq 999 > totals.csv"
    assert "'totals.csv'" in CodeTool(box).run({"code": code, "language": "bash"}).texts[0]
