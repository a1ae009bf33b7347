import asyncio
import datetime
import threading
import time

import pydantic
import pytest

import kernelexec


@pytest.fixture
def box(local_box):
    return local_box


class Order(pydantic.BaseModel):
    sku: str
    day: datetime.date


def price(sku: str, count: int = 1) -> dict:
    """The price of an item."""
    if sku == "none":
        raise LookupError("no such item")
    return {"sku": sku, "total": 2.5 * count}


async def weekday(order: Order) -> str:
    return order.day.strftime("%A")


def test_a_tool_is_called_from_each_language(box, language):
    code = {
        "python": "print((await price(sku='é', count=2))['total'], (await price({'sku': 'b'}))['sku'], (await price('c'))['sku'])",
        "r": "cat(format(price(sku = 'é', count = 2)$total, nsmall = 1), price(sku = 'b')$sku, paste0(price('c')$sku, '\\n'))",
        "bash": """echo $(price '{"sku": "é",\n"count": 2}' | grep -o '5.0') $(for s in b c; do echo "{\\"sku\\": \\"$s\\"}"; done | xargs -d '\\n' -n1 price | jq -r .sku)""",
    }
    result = box.run(code[language], language=language, tools=[price])
    assert result.output == "5.0 b c\n"
    first = result.tool_calls[0]
    assert (first.name, first.arguments, first.result, first.error) == (
        "price",
        {"sku": "é", "count": 2},
        {"sku": "é", "total": 5.0},
        None,
    )


def test_a_tools_exception_is_an_ordinary_error_without_the_hosts_traceback(box, language):
    code = {
        "python": "await price(sku='none')",
        "r": "price(sku = 'none')",
        "bash": """price '{"sku": "none"}'""",
    }
    result = box.run(code[language], language=language, tools=[price])
    assert (result.status, result.exit_code) == ("error", 1)
    assert "price: LookupError: no such item" in result.output
    assert "test_tools" not in str(result.to_dict())


@pytest.mark.parametrize(
    ("call", "says"),
    [("sku=5", "sku"), ("", "missing"), ("sku='a', extra=1", "extra"), ("sku='a' * 9_000_000", "8 MiB")],
)
@pytest.mark.semantics
def test_arguments_are_checked_on_the_host(box, call, says):
    result = box.run(f"await price({call})", tools=[price])
    assert (result.error.name, says in result.error.message) == ("ToolError", True)


def test_arguments_become_their_declared_types_and_results_stay_out_of_output(box):
    result = box.run("day = await weekday(order={'sku': 'a', 'day': '2024-02-29'})", tools=[weekday])
    assert (result.output, result.tool_calls[0].result) == ("", "Thursday")


def test_results_must_be_json_and_bounded(box):
    tools = {"odd": lambda: object(), "huge": lambda: "x" * 9_000_000}
    assert "not JSON" in box.run("await odd()", tools=tools).output
    assert "over 8 MiB" in box.run("await huge()", tools=tools).output


@pytest.mark.parametrize("is_async", [False, True])
def test_sixteen_calls_run_side_by_side_and_no_more(box, is_async):
    running, peaks = set(), []
    sixteen_have_begun = threading.Event()  # The first calls wait for it, however slowly a busy sandbox makes them.

    def begin(n):
        running.add(n)
        peaks.append(len(running))
        if len(running) >= 16:
            sixteen_have_begun.set()

    def plain(n):
        begin(n)
        sixteen_have_begun.wait(10)
        time.sleep(0.3)
        running.discard(n)
        return n

    async def awaited(n):
        begin(n)
        await asyncio.to_thread(sixteen_have_begun.wait, 10)
        await asyncio.sleep(0.3)
        running.discard(n)
        return n

    code = "import asyncio; await asyncio.gather(*(slow(n=n) for n in range(40))) == list(range(40))"
    assert box.run(code, tools={"slow": awaited if is_async else plain}).output == "True\n"
    assert max(peaks) == 16


def test_a_hook_can_refuse_a_call(box):
    code = "print((await price(sku='a'))['sku']); await price(sku='b')"
    result = box.run(code, tools=[price], on_tool_call=lambda name, arguments: arguments["sku"] != "b")
    assert (result.stdout, "refused" in result.error.message) == ("a\n", True)


@pytest.mark.alone
def test_the_deadline_holds_while_a_tool_hangs(box, language):
    release = threading.Event()
    code = {"python": "await hang()", "r": "hang()", "bash": "hang"}
    with box.session(tools={"hang": lambda: release.wait(), "ping": lambda: 1}, language=language) as session:
        result = session.run(code[language], timeout=0.5)
        assert (result.status, result.state_lost, len(result.tool_calls)) == ("timeout", False, 1)
        assert session.run(code[language].replace("hang", "ping")).output.endswith("1\n")
    release.set()


def test_a_tool_without_a_usable_name_is_refused(box):
    with pytest.raises(kernelexec.InputError, match="plain name"):
        box.run("", tools=[lambda: 1])


def test_an_async_tool_that_exits_fails_only_its_own_call(box):
    async def leave():
        raise SystemExit(2)

    code = "try: await leave()\nexcept ToolError as error: print(error)\nawait weekday(order={'sku': 'a', 'day': '2024-02-29'})"
    assert box.run(code, tools=[leave, weekday], timeout=9).output == "leave: RuntimeError: SystemExit(2)\n'Thursday'\n"


@pytest.mark.semantics
def test_a_tool_wins_over_a_builtin_or_program_of_its_name(box):
    assert box.run("test; head", language="bash", tools={"test": lambda: 1, "head": lambda: 2}).output == "1\n2\n"


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("value = price('a'); print(type(value), value['total'])", "<class 'dict'> 2.5\n"),
        ("call = price('a')\n(await call)['total']", "2.5\n"),
        ("import asyncio; asyncio.run(price('a'))['total']", "2.5\n"),
        ("import asyncio; asyncio.new_event_loop().run_until_complete(price('a'))['total']", "2.5\n"),
        ("import asyncio; (await asyncio.create_task(price('a')))['total']", "2.5\n"),
        ("import asyncio\nasync def main(): price('a')\nasyncio.run(main())", ""),
        ("import asyncio; held = price('a'); await asyncio.sleep(0)", ""),
    ],
)
@pytest.mark.semantics
def test_a_tool_is_called_once_with_or_without_await(box, code, output):
    result = box.run(code, tools=[price])
    assert (result.output, [call.result for call in result.tool_calls]) == (
        output,
        [{"sku": "a", "total": 2.5}],
    )


@pytest.mark.semantics
def test_a_failed_call_that_nothing_awaited_fails_the_cell(box):
    assert box.run("price('none'); await price('a')", tools=[price]).error.name == "ToolError"


def test_many_threads_can_call_tools(box):
    code = "from concurrent.futures import ThreadPoolExecutor as Pool; len(list(Pool(60).map(slow, range(120))))"
    assert box.run(code, tools={"slow": lambda n: time.sleep(0.05)}, timeout=20).output == "120\n"
