"""SandboxFusion's client, the E2B back ends of agent frameworks, and the examples for those frameworks."""

import asyncio
import base64
import io
import runpy
from pathlib import Path

import pytest
from support import ROOT

CODE = "import matplotlib.pyplot as plt; plt.plot([1]); print(6 * 7)"


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def test_sandbox_fusions_client_runs_code_and_notebooks(server):
    import sandbox_fusion as fusion

    endpoint = server.url.replace("//", f"//x:{server.token}@")
    request = fusion.RunCodeRequest(
        code="open('out', 'w').write(input())", language="python", stdin="hi", fetch_files=["out"]
    )
    reply = fusion.run_code(request, endpoint, max_attempts=1)
    assert (reply.status, reply.run_result.return_code, base64.b64decode(reply.files["out"])) == ("Success", 0, b"hi")
    notebook = fusion.run_jupyter(fusion.RunJupyterRequest(cells=["n = 6", "n * 7"]), endpoint, max_attempts=1)
    assert notebook.cells[1].display == [{"text/plain": "42"}]
    with pytest.raises(Exception, match="does not support the language 'cpp'"):
        fusion.run_code(fusion.RunCodeRequest(code="", language="cpp"), endpoint, max_attempts=1)


def scripted_smolagents_model(*replies):
    from smolagents import ChatMessage, Model

    class Scripted(Model):
        def generate(self, messages, **_):
            self.last_messages = messages
            return ChatMessage.from_dict({"role": "assistant", **waiting.pop(0)})

    waiting = list(replies)
    return Scripted(model_id="scripted")


def test_smolagents_runs_its_code_agent_on_the_e2b_back_end(server, point_e2b_at):
    from smolagents import CodeAgent

    point_e2b_at(server)
    steps = ["<code>n = given * 7; print(n)</code>", "<code>final_answer({'n': n})</code>"]
    with CodeAgent([], scripted_smolagents_model(*({"content": step} for step in steps)), executor_type="e2b") as agent:
        assert agent.run("Multiply.", additional_args={"given": 6}) == {"n": 42}


@pytest.mark.parametrize("kind", ["e2b", "e2b_code_interpreter"])
def test_the_openai_agents_sdk_works_in_an_e2b_sandbox(server, point_e2b_at, kind):
    from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
    from agents.sandbox import Manifest
    from agents.sandbox.entries import File

    async def main():
        client = E2BSandboxClient()
        manifest = Manifest(entries={"in/given.txt": File(content=b"6")})
        session = await client.create(manifest=manifest, options=E2BSandboxClientOptions(sandbox_type=kind))
        async with session:
            await session.write(Path("times.py"), io.BytesIO(b"print(7 * int(open('in/given.txt').read()))"))
            done = await session.exec("python times.py | tee out.txt")
            archive = await session.persist_workspace()
            return done.stdout, (await session.read(Path("out.txt"))).read(), b"out.txt" in archive.read()

    point_e2b_at(server)
    assert asyncio.run(main()) == (b"42\n", b"42\n", True)


def test_the_pydantic_ai_example_gives_the_model_text_and_pictures():
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def model(messages, info):
        if len(messages) == 1:
            assert "code" in info.function_tools[0].parameters_json_schema["required"]
            return ModelResponse([ToolCallPart("code_interpreter", {"code": CODE})])
        return ModelResponse([TextPart(repr(messages[-1].parts))])

    told = example("pydantic_ai_agent.py")["ask"](FunctionModel(model), "Plot.")
    assert "42" in told and "image/png" in told


def test_the_openai_agents_example_gives_the_model_text_and_pictures():
    import agents
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    class Scripted(agents.Model):
        async def get_response(self, system_instructions, input, *_, **__):
            if input[-1].get("type") == "function_call_output":
                text = ResponseOutputText(type="output_text", text=repr(input[-1]["output"]), annotations=[])
                item = ResponseOutputMessage(
                    id="2", type="message", role="assistant", status="completed", content=[text]
                )
            else:
                arguments = f'{{"code": "{CODE}"}}'
                item = ResponseFunctionToolCall(
                    type="function_call", call_id="1", name="code_interpreter", arguments=arguments
                )
            return agents.ModelResponse([item], agents.Usage(), None)

        def stream_response(self, *_, **__):
            raise AssertionError("The example does not stream.")

    agents.set_tracing_disabled(True)
    told = asyncio.run(example("openai_agents_sdk.py")["ask"](Scripted(), "Plot."))
    assert "42" in told and "'input_image'" in told


def test_the_smolagents_example_gives_the_model_the_output():
    def call(name, **arguments):
        return {
            "content": "",
            "tool_calls": [{"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}],
        }

    model = scripted_smolagents_model(
        call("code_interpreter", code="cat(6 * 7)", language="r"), call("final_answer", answer="Done")
    )
    assert example("smolagents_agent.py")["ask"](model, "Multiply.") == "Done"
    assert "Observation:\\n42" in repr(model.last_messages[-1].content)
