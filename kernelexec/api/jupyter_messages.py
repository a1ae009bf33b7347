"""The contents of a Jupyter kernel's messages, for the installed kernels and the server's kernel API alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelexec.common.languages import LANGUAGES
from kernelexec.result import Chunk, Result

Content = dict[str, Any]
IMPLEMENTATION = "kernelexec"
BANNER = "A kernelexec session: cells run in a sandbox."


def language_info(language: str) -> Content:
    return {**LANGUAGES[language].notebook.language_info, "version": ""}


def output_message(chunk: Chunk, execution_count: int) -> tuple[str, Content]:
    """Its type and content. A notice goes to stderr."""
    stream = "stdout" if chunk.kind == "stdout" else "stderr"
    content = dict(chunk.output or {"name": stream, "text": str(chunk)})
    if "execution_count" in content:
        content["execution_count"] = execution_count
    return content.pop("output_type", "stream"), content


def failure_in(result: Result) -> Content | None:
    error = result.error
    if error is None:
        return None
    return {"ename": error.name, "evalue": error.message, "traceback": error.traceback.split("\n")}


def failure_from(error: BaseException) -> Content:
    """For what was raised in place of a result. It has not been published yet."""
    name = type(error).__name__
    return {"ename": name, "evalue": str(error), "traceback": [f"{name}: {error}"]}


def execute_reply(execution_count: int, failure: Content | None) -> Content:
    reply = {"status": "error" if failure else "ok", "execution_count": execution_count}
    return reply | {"payload": [], "user_expressions": {}} | (failure or {})


def complete_reply(cursor: int, found: Mapping[str, Any]) -> Content:
    return {"status": "ok", "matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}, **found}


def inspect_reply(text: str) -> Content:
    return {"status": "ok", "found": bool(text), "data": {"text/plain": text} if text else {}, "metadata": {}}
