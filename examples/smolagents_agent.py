"""The code tool in smolagents, whose tools answer in text: python smolagents_agent.py MODEL"""

import sys

from smolagents import OpenAIModel, Tool, ToolCallingAgent

import kernelexec
from kernelexec.agents import CodeTool


class CodeInterpreter(Tool):
    output_type = "string"

    def __init__(self, code_tool):
        definition = code_tool.definition("anthropic")
        self.name, self.description = definition["name"], definition["description"]
        self.inputs = {
            "code": {"type": "string", "description": "The cell to run."},
            "language": {"type": "string", "description": "python, r or bash", "nullable": True},
        }
        self.code_tool = code_tool
        super().__init__()

    def forward(self, code, language=None):
        return "".join(self.code_tool.run({"code": code, "language": language}).texts)


def ask(model, question):
    with kernelexec.Interpreter() as box, box.session() as session:
        code_tool = CodeTool(session)
        return ToolCallingAgent([CodeInterpreter(code_tool)], model, instructions=code_tool.instructions()).run(
            question
        )


if __name__ == "__main__":
    print(ask(OpenAIModel(sys.argv[1]), "What is the sum of the first 50 primes?"))
