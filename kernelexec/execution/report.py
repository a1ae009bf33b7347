"""Makes a run's `Result`, with the text that a model reads: everything in order, plain, and within its budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelexec.common.text import clip, plain
from kernelexec.execution.attachments import Collected
from kernelexec.execution.cell import Run
from kernelexec.execution.outcome import with_limits
from kernelexec.export.entries import Output
from kernelexec.images.spec import R_PACKAGE_ADVICE
from kernelexec.result import Chunk, ErrorInfo, Result, Status


def build_result(run: Run, collect: Callable[[list[Output]], Collected]) -> tuple[Result, list[Chunk]]:
    """The result, and the closing chunks that its listener has yet to hear. This blocks."""
    settings = run.cell.settings
    transcript = run.transcript
    outputs = transcript.outputs()
    collected = collect(outputs)

    outcome, notices = with_limits(run.outcome, run.limits_reached, settings)
    if outcome.lacks_package:
        notices.append(R_PACKAGE_ADVICE)
    notices += transcript.notices
    notices += [notice for notice in (collected.left_out, collected.outside) if notice]
    error = replace(outcome.error, traceback=plain(outcome.error.traceback)) if outcome.error else None
    closing = [_error_chunk(error)] if error else []
    closing += [Chunk(f"[{notice}]\n", "notice") for notice in notices]

    text, was_cut = model_text(outputs, collected.display_texts, closing, settings.max_output_chars, transcript.log.cut)
    result = Result(
        status=outcome.status,
        exit_code=outcome.exit_code,
        output=text,
        stdout=transcript.streams["stdout"].text(),
        stderr=transcript.streams["stderr"].text(),
        outputs=[*outputs, *(chunk.output for chunk in closing if chunk.output)],
        error=error,
        attachments=collected.attachments,
        duration_ms=round(run.seconds * 1000, 3),
        truncated=was_cut or transcript.was_cut or collected.left_out is not None,
        state_lost=bool(outcome.lost),
        line=outcome.line if outcome.status == Status.TIMEOUT else None,
        tool_calls=run.tool_calls,
        language=settings.language,
        started_at=run.started_at,
        secrets=settings.env,
    )
    return result, closing


def _error_chunk(error: ErrorInfo) -> Chunk:
    """The traceback if the language gave one, and kernelexec's own finding in brackets."""
    text = error.traceback or f"[{error.message}]"
    if error.name == "OutOfMemory" and error.traceback:
        text += f"\n[{error.message}]"
    output = {"output_type": "error", "ename": error.name, "evalue": error.message, "traceback": text.split("\n")}
    return Chunk(f"{text}\n", "error", output)


def model_text(
    outputs: list[Output], display_texts: dict[int, str], closing: Sequence[str], limit: int, already_cut: int
) -> tuple[str, bool]:
    """Return the text, and whether it had to be cut. The `closing` lines are the last to give way."""
    parts: list[str] = []
    for output in outputs:
        if output["output_type"] == "stream":
            parts.append(output["text"])
        else:
            parts.append(_line_break(parts[-1] if parts else "") + display_texts[id(output)])
    body = plain("".join(parts))
    ending = plain("".join(closing))
    if ending:
        body += _line_break(body)
    if len(body) + len(ending) <= limit:
        return body + ending, False
    ending = clip(ending, max(limit // 2, limit - len(body)))
    return clip(body, limit - len(ending), already_cut) + ending, True


def _line_break(text: str) -> str:
    return "\n" if text and not text.endswith("\n") else ""
