"""The code tool as a LangChain tool. Give `code_interpreter` to `bind_tools` or to an agent."""

from langchain_core.tools import StructuredTool

import kernelexec
from kernelexec.agents import CodeTool

tool = CodeTool(kernelexec.Interpreter())
definition = tool.definition("anthropic")


def run(**arguments):
    answer = tool.run(arguments)
    images = [{"type": "image", "mime_type": kind, "base64": data} for kind, data in answer.images]
    return [*({"type": "text", "text": text} for text in answer.texts), *images]


code_interpreter = StructuredTool(
    name=definition["name"],
    description=definition["description"],
    args_schema=definition["input_schema"],
    func=run,
)

call = {"type": "tool_call", "id": "1", "name": "code_interpreter", "args": {"code": "2 ** 100"}}
print(code_interpreter.invoke(call).text)
