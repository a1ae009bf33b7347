"""Runs a request's code, and gives the verdict. What is the server's doing never counts against the program."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from kernelexec.api.interpreter import run_with_extras
from kernelexec.api.session import AsyncSession
from kernelexec.common.sizes import MIB
from kernelexec.errors import CapacityError, InputError
from kernelexec.execution.source import Extras, Source
from kernelexec.result import Result, Status
from kernelexec.server.fusion.files import Files, need_session
from kernelexec.server.fusion.models import RunCode, RunJupyter
from kernelexec.server.service import Service

Reply = dict[str, Any]
_STREAM_CHARACTERS = 16_000_000
_LEAST_MEMORY = 64 * MIB
_SHORTEST_SECONDS = 0.001
_MOST_EXCUSED_TIMEOUTS, _MOST_EXCUSED_SECONDS = 4, 1
_TESTS_FILE = "/work/test_submitted.py"
_RUN_TESTS = f"import sys, pytest; sys.exit(pytest.main([{_TESTS_FILE!r}, *sys.argv[1:]]))"


class StoppedError(CapacityError):
    """The program has run, and may itself be the cause. So it is for its client to try again."""


def unless_stopped(result: Result) -> Result:
    if "total_memory" in result.limits_reached:
        raise StoppedError("The server ran short of memory (total_memory), and stopped the program.")
    return result


def reply(status: str, message: str = "", **fields: Any) -> Reply:
    return {"status": status, "message": message, "executor_pod_name": None, "files": {}, **fields}


class _Run:
    def __init__(self, service: Service, language: str, memory_mb: int | None, files: Files) -> None:
        known = service.served_language(language)
        if known is None:
            titles = service.language_titles
            raise InputError(f"kernelexec does not support the language {language!r:.50}. It runs {titles} and pytest.")
        self.files = files
        self._service = service
        self._most_characters = service.limit_or("max_stream_chars", _STREAM_CHARACTERS)
        self._ceilings_in_force: dict[str, str] = {}  # Those that are below what was asked for.
        self.options: dict[str, Any] = service.own_options | {
            "language": known.name,
            "max_stream_chars": self._most_characters,
            "memory": self._memory_for(memory_mb),
            "files": files.in_workspace,
        }

    def _memory_for(self, megabytes: int | None) -> int | None:
        ceiling = self._service.operator_settings.memory
        if megabytes is None or megabytes <= 0:
            return None
        if megabytes * MIB > ceiling:
            self._ceilings_in_force[Status.OUT_OF_MEMORY] = f"memory up to {ceiling // MIB} MB"
        return min(max(megabytes * MIB, _LEAST_MEMORY), ceiling)

    def extras(self, seconds: float, slack: float) -> Extras:
        ceiling = self._service.longest_cell_seconds
        if seconds > ceiling:
            self._ceilings_in_force[Status.TIMEOUT] = f"a timeout up to {ceiling:g} seconds"
        seconds = min(max(seconds, _SHORTEST_SECONDS), ceiling)
        excused = min(_MOST_EXCUSED_TIMEOUTS * seconds + _MOST_EXCUSED_SECONDS, slack)
        return Extras(seconds=seconds, excused_seconds=excused, attaches=False, table_cells=0)

    def session(self) -> AsyncSession:
        return self._service.box.session(**self.options)

    async def fetch(self, session: AsyncSession) -> dict[str, str]:
        return await self.files.fetch(session, self._service.operator_settings.max_attachment_bytes)

    def verdict(self, result: Result, *, has_failed: bool) -> tuple[str, str]:
        """The status and the message."""
        unless_stopped(result)
        if result.status in self._ceilings_in_force:
            ceiling = self._ceilings_in_force[result.status]
            return "SandboxError", f"The program was stopped sooner than was asked, as this server allows {ceiling}."
        limits = [f"The sandbox reached its limit on {name}." for name in result.limits_reached]
        if max(len(result.stdout), len(result.stderr)) <= self._most_characters:
            return "Failed" if has_failed else "Success", " ".join(limits)
        cut = f"The output was cut, as it is over {self._most_characters:,} characters (max_stream_chars)."
        is_verdict_in_doubt = not has_failed and len(result.stdout) > self._most_characters
        status = "SandboxError" if is_verdict_in_doubt else "Failed" if has_failed else "Success"
        return status, " ".join([cut, *limits])


def _process_report(seconds: float, exit_code: int | None, stdout: str = "", stderr: str = "") -> dict[str, Any]:
    """There is no `exit_code` after a timeout."""
    status = "TimeLimitExceeded" if exit_code is None else "Finished"
    return {"status": status, "execution_time": seconds, "return_code": exit_code, "stdout": stdout, "stderr": stderr}


async def run_code(service: Service, body: RunCode) -> Reply:
    files = Files(body)
    code, language = body.code, body.language
    if language.lower() == "pytest":
        files.in_workspace[_TESTS_FILE] = code.encode()
        code, language = _RUN_TESTS, "python"
    run = _Run(service, language, body.memory_mb, files)
    # A program that caught an interrupt could print its answer after the deadline.
    extras = replace(run.extras(body.run_timeout, body.slack), has_grace=False)
    fetched = {}
    if need_session(body):
        source = replace(Source.checked(code, body.stdin, body.args, script=True), extras=extras)
        async with run.session() as session:
            await files.put_elsewhere(session)
            result = await service.run_cell(session, source)
            fetched = await run.fetch(session)
    else:
        options = run.options | {"stdin": body.stdin, "args": body.args, "script": True}
        result = await service.metrics.watch(run_with_extras(service.box, code, extras, options))
    exit_code = None if result.status == Status.TIMEOUT else result.exit_code
    report = _process_report(result.duration_ms / 1000, exit_code, result.stdout, result.stderr)
    status, message = run.verdict(result, has_failed=result.status != Status.OK)
    return reply(status, message, compile_result=None, run_result=report, files=fetched)


async def run_jupyter(service: Service, body: RunJupyter) -> Reply:
    """A cell that raises does not stop the others. One that runs out of time, or loses the kernel, does."""
    run = _Run(service, body.kernel, None, Files(body))
    sources = [Source.checked(code) for code in body.cells]
    cells = []
    status, message = "Success", ""
    exit_code: int | None = 0
    async with run.session() as session:
        await run.files.put_elsewhere(session)
        started = time.monotonic()
        for source in sources:
            seconds_left = body.total_timeout - (time.monotonic() - started)
            extras = run.extras(min(body.cell_timeout or seconds_left, seconds_left), body.slack)
            result = await service.run_cell(session, replace(source, extras=extras))
            cells.append(_cell_report(result))
            has_failed = result.status == Status.TIMEOUT or result.state_lost
            status, message = run.verdict(result, has_failed=has_failed)
            if has_failed:
                exit_code = None if result.status == Status.TIMEOUT else result.exit_code or 1
            if status != "Success":
                break
        driver = _process_report(time.monotonic() - started, exit_code)
        return reply(status, message, driver=driver, cells=cells, files=await run.fetch(session))


def _cell_report(result: Result) -> dict[str, Any]:
    errors = (output for output in result.outputs if output["output_type"] == "error")
    return {
        "stdout": result.stdout,
        "stderr": result.stderr,
        "display": [output["data"] for output in result.outputs if "data" in output],
        "error": [{name: error[name] for name in ("ename", "evalue", "traceback")} for error in errors],
    }
