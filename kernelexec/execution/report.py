"""Makes a run's `Result`, with the text that a model reads: everything in order, plain, and within its budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelexec.common.text import clip, plain
from kernelexec.config import Settings
from kernelexec.execution.attachments import Collected
from kernelexec.execution.cell import Run
from kernelexec.execution.outcome import from_exit_code, with_limits
from kernelexec.execution.transcript import without_values
from kernelexec.execution.values import VALUES_FORM, tables_in
from kernelexec.export.entries import Output
from kernelexec.result import Chunk, ErrorInfo, Result, Status


def build_result(run: Run, collect: Callable[[list[Output]], Collected]) -> tuple[Result, list[Chunk]]:
    """The result, and the closing chunks that its listener has yet to hear. This blocks."""
    settings = run.cell.settings
    transcript = run.transcript
    with_values = transcript.outputs_with_values()
    outputs = list(map(without_values, with_values))
    collected = collect(outputs)
    forms = [output["data"][VALUES_FORM] for output in with_values if VALUES_FORM in output.get("data", ())]
    tables, lacks_a_table = ([], False) if run.cell.source.extras.imitates_e2b else tables_in(forms)
    if lacks_a_table:
        transcript.add_cut(
            "A data frame's values were left out of the result's tables. They are too large, or of an odd type."
        )

    outcome, notices = with_limits(run.outcome, run.limits_reached, settings)
    if outcome.lacks_package:
        notices.append(_package_advice(settings))
    notices += transcript.notices
    notices += [notice for notice in (collected.left_out, collected.outside) if notice]
    error = replace(outcome.error, traceback=plain(outcome.error.traceback)) if outcome.error else None
    # A script has written its own traceback.
    told = (
        from_exit_code(outcome.exit_code).error if run.cell.source.script and outcome.status == Status.ERROR else error
    )
    closing = [_error_chunk(told)] if told else []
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
        tables=tables,
        limits_reached=sorted(run.limits_reached),
    )
    return result, closing


def _package_advice(settings: Settings) -> str:
    """What a model can really do about a package that is not there."""
    if settings.allow_packages:
        which = "" if "*" in settings.allow_packages else f" These are allowed: {', '.join(settings.allow_packages)}."
        return f"To add a package, name it in the `packages` argument, instead of installing it in the code.{which}"
    if settings.has_network and settings.language != "r":
        return "`pip install` can add a package, if its index is among the hosts that can be reached."
    keyword = "r_packages" if settings.language == "r" else "packages"
    return (
        f"A cell cannot install packages here. Use those that are installed, or ask the user to add it with {keyword}=."
    )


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
