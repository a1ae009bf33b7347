"""What the providers refuse and their SDKs' types let through. Each function returns the rules broken."""

import base64
import io
import json

from PIL import Image


def picture_faults(mime_type, data):
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    if mime_type not in ("image/png", "image/jpeg", "image/gif", "image/webp"):
        yield f"{mime_type} is not a type of picture that is taken"
    if Image.MIME[image.format] != mime_type:
        yield "a picture is not of the type that it claims"
    if len(data) > 5_000_000 or max(image.size) > 2000:
        yield "a picture is too large"


def anthropic_result_faults(result):
    for block in result["content"]:
        if block["type"] == "image":
            yield from picture_faults(block["source"]["media_type"], block["source"]["data"])
        if block["type"] != "text" and result.get("is_error"):
            yield "a result with is_error may hold only text"
        if block["type"] == "text" and not block["text"].strip():
            yield "a text block is blank"


def function_faults(function):
    schema = function["parameters"]
    if len(function["description"]) > 1024:
        yield "Azure takes a description of at most 1,024 characters"
    if function.get("strict") and (
        schema["required"] != list(schema["properties"]) or schema.get("additionalProperties") is not False
    ):
        yield "strict mode needs every property required, and no others allowed"


def data_url_faults(url):
    header, _, data = url.partition(";base64,")
    return picture_faults(header.removeprefix("data:"), data)


def request_faults(request):
    """For a request to Anthropic's Messages, or to OpenAI's Responses or Chat Completions."""
    for tool in request.get("tools", ()):
        if tool.get("type") == "function":
            yield from function_faults(tool.get("function", tool))
    for item in (*request.get("messages", ()), *request.get("input", ())):
        parts = item.get("content", item.get("output"))
        for part in parts if isinstance(parts, list) else ():
            if item.get("role") == "tool" and part["type"] != "text":
                yield "a tool message may hold only text"
            if part["type"] == "tool_result":
                yield from anthropic_result_faults(part)
            if part["type"] == "input_image":
                yield from data_url_faults(part["image_url"])
            if part["type"] == "image_url":
                yield from data_url_faults(part["image_url"]["url"])


def mcp_result_faults(result):
    """For Claude Desktop, which passes a result on to Anthropic."""
    from anthropic.lib.tools.mcp import mcp_content

    if len(json.dumps(result.model_dump(mode="json"))) > 1_000_000:
        yield "Claude Desktop takes a result of at most 1 MB"
    blocks = [mcp_content(block) for block in result.content]  # This raises on resource_link and SVG.
    yield from anthropic_result_faults({"content": blocks, "is_error": result.is_error})
