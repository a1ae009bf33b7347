"""An agent loop on OpenAI's Responses API.

OPENAI_API_KEY=... python examples/openai_loop.py MODEL
"""

import sys

import openai

import kernelexec
from kernelexec.agents import CodeTool

client = openai.OpenAI()
items = [{"role": "user", "content": "Plot R's cars data, and tell me its correlation."}]

with kernelexec.Interpreter() as box:
    tool = CodeTool(box, max_calls=20)
    while True:
        reply = client.responses.create(
            model=sys.argv[1],
            instructions=tool.instructions(),
            tools=[tool.definition("openai")],
            input=items,
        )
        calls = [item for item in reply.output if item.type == "function_call"]
        if not calls:
            break
        items += [*reply.output, *tool.handle_all(calls, turn_id=reply.id)]

print(reply.output_text)
