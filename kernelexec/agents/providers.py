"""The providers' shapes for a tool's definition, a call to it, and its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kernelexec.agents.answers import Answer
from kernelexec.agents.arguments import schema
from kernelexec.agents.prompts import TOOL_NAME
from kernelexec.backends.protocol import Offer
from kernelexec.errors import InputError

Provider = Literal["anthropic", "openai", "openai-chat"]
_LONGEST_AZURE_DESCRIPTION = 1024


@dataclass(frozen=True)
class Call:
    provider: Provider
    id: str
    name: object
    arguments: object


def _split_lines(text: str, limit: int) -> tuple[str, str]:
    """The whole lines that fit in `limit` characters, and the others."""
    if len(text) <= limit:
        return text, ""
    end = text.rindex("\n", 0, limit + 1)
    return text[:end], text[end + 1 :]


def definition(provider: str, description: str, offer: Offer) -> dict[str, Any]:
    # What does not fit in the description goes with the `code` argument, which has no such limit.
    head, rest = _split_lines(description, _LONGEST_AZURE_DESCRIPTION)
    strict_parameters = schema(offer, strict=True)
    if rest:
        strict_parameters["properties"]["code"]["description"] += f"\n{rest}"
    function = {"name": TOOL_NAME, "description": head, "parameters": strict_parameters, "strict": True}
    shapes: dict[str, dict[str, Any]] = {
        "anthropic": {"name": TOOL_NAME, "description": description, "input_schema": schema(offer)},
        "openai": {"type": "function", **function},
        "openai-chat": {"type": "function", "function": function},
    }
    if provider not in shapes:
        raise InputError(f"{provider!r} is not a provider. Use {', '.join(map(repr, shapes))}.")
    return shapes[provider]


def as_data(value: Any) -> Any:
    """An SDK's object as plain data."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def read_call(tool_call: Any) -> Call:
    data = as_data(tool_call)
    if isinstance(data, Mapping):
        if data.get("type") == "tool_use" and "id" in data:
            return Call("anthropic", data["id"], data.get("name"), data.get("input"))
        if "call_id" in data:
            return Call("openai", data["call_id"], data.get("name"), data.get("arguments"))
        function = data.get("function")
        if isinstance(function, Mapping) and "id" in data:
            return Call("openai-chat", data["id"], function.get("name"), function.get("arguments"))
    raise InputError(
        "This is not a tool call, so there is no id to answer to. Pass Anthropic's tool_use block, "
        "or OpenAI's function_call item or tool_calls entry."
    )


def anthropic_blocks(answer: Answer) -> list[dict[str, Any]]:
    images = (
        {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
        for kind, data in answer.images
    )
    return [*({"type": "text", "text": text} for text in answer.texts), *images]


def shaped(call: Call, answer: Answer) -> list[dict[str, Any]]:
    """The result. Chat Completions has text-only tool messages, so its pictures follow in a user message."""
    if call.provider == "anthropic":
        content = anthropic_blocks(answer)
        return [{"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": answer.is_error}]
    urls = [f"data:{kind};base64,{data}" for kind, data in answer.images]
    if call.provider == "openai":
        output = [{"type": "input_text", "text": text} for text in answer.texts]
        output += [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
        return [{"type": "function_call_output", "call_id": call.id, "output": output}]
    texts = [{"type": "text", "text": text} for text in answer.texts]
    messages: list[dict[str, Any]] = [{"role": "tool", "tool_call_id": call.id, "content": texts}]
    if urls:
        label = {"type": "text", "text": f"The images that {TOOL_NAME} call {call.id} returned:"}
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        messages.append({"role": "user", "content": [label, *pictures]})
    return messages
