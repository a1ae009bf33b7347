"""The bodies of SandboxFusion's requests. Fields that are not here are passed over, as by its own server."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

# verl waits for a request's two timeouts and ten seconds more.
_SLACK_BESIDE_COMPILING, _ANSWER_BESIDE_TIMEOUTS = 7, 9
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class WithFiles(BaseModel):
    files: dict[str, str | None] = Field(default={}, max_length=100_000)  # In base64.
    fetch_files: list[str] = Field(default=[], max_length=1000)


class RunCode(WithFiles):
    code: str
    language: str
    stdin: str | None = None
    args: list[str] | None = None
    run_timeout: _Seconds = 10
    compile_timeout: _Seconds = 10
    memory_mb: int | None = Field(default=None, alias="memory_limit_MB")  # Or -1 for none.

    @property
    def slack(self) -> float:
        """How late it may start or end, with its answer still in time for verl."""
        return self.compile_timeout + _SLACK_BESIDE_COMPILING

    @property
    def longest_answer(self) -> float:
        return self.compile_timeout + self.run_timeout + _ANSWER_BESIDE_TIMEOUTS


class RunJupyter(WithFiles):
    cells: list[str]
    kernel: str = "python3"
    cell_timeout: _Seconds = 0  # For none.
    total_timeout: _Seconds = 45

    @property
    def slack(self) -> float:
        return 60
