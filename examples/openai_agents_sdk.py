"""The code tool in the OpenAI Agents SDK: python openai_agents_sdk.py MODEL"""

import asyncio
import sys

from agents import Agent, FunctionTool, Runner, ToolOutputImage, ToolOutputText

import kernelexec
from kernelexec.agents import CodeTool


async def ask(model, question):
    async with kernelexec.AsyncInterpreter() as box, box.session() as session:
        code_tool = CodeTool(session)

        async def run(_context, arguments):
            answer = await code_tool.run(arguments, provider="openai")
            pictures = [ToolOutputImage(image_url=f"data:{kind};base64,{data}") for kind, data in answer.images]
            return [*(ToolOutputText(text=text) for text in answer.texts), *pictures]

        definition = code_tool.definition("openai")
        tool = FunctionTool(
            definition["name"], definition["description"], definition["parameters"], run, strict_json_schema=False
        )
        agent = Agent("Analyst", model=model, instructions=code_tool.instructions(), tools=[tool])
        return (await Runner.run(agent, question)).final_output


if __name__ == "__main__":
    print(asyncio.run(ask(sys.argv[1], "Plot the first 50 primes, and tell me their sum.")))
