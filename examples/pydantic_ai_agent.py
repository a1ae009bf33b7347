"""The code tool in pydantic-ai: python pydantic_ai_agent.py PROVIDER:MODEL"""

import base64
import sys

from pydantic_ai import Agent, BinaryContent, Tool

import kernelexec
from kernelexec.agents import CodeTool


def ask(model, question):
    with kernelexec.Interpreter() as box, box.session() as session:
        code_tool = CodeTool(session)

        def run(**arguments):
            answer = code_tool.run(arguments)
            pictures = [BinaryContent(base64.b64decode(data), media_type=kind) for kind, data in answer.images]
            return [*answer.texts, *pictures]

        definition = code_tool.definition("anthropic")
        tool = Tool.from_schema(run, definition["name"], definition["description"], definition["input_schema"])
        return Agent(model, instructions=code_tool.instructions(), tools=[tool]).run_sync(question).output


if __name__ == "__main__":
    print(ask(sys.argv[1], "Plot the first 50 primes, and tell me their sum."))
