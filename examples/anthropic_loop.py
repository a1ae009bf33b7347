"""An agent loop on Anthropic's API. After a timeout, the model is told why and carries on in smaller cells.

ANTHROPIC_API_KEY=... python examples/anthropic_loop.py MODEL
"""

import sys

import anthropic

import kernelexec
from kernelexec.agents import CodeTool

client = anthropic.Anthropic()
messages = [{"role": "user", "content": "How many primes are there below ten million?"}]

with kernelexec.Interpreter() as box, box.session() as session:
    tool = CodeTool(session, on_timeout="retry", max_retries=2, max_calls=20)
    while True:
        reply = client.messages.create(
            model=sys.argv[1],
            max_tokens=4096,
            system=tool.instructions(),
            tools=[tool.definition("anthropic")],
            messages=messages,
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            break
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": tool.handle_all(calls, turn_id=reply.id)})

print("".join(block.text for block in reply.content if block.type == "text"))
