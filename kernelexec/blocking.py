"""The blocking interface. Each method is the async one, run to its end on the caller's thread."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from .config import ENV_PREFIX, POOL_SETTINGS
from .interpreter import AsyncInterpreter
from .result import Result
from .session import AsyncSession

_P = ParamSpec("_P")
_T = TypeVar("_T")


def finish(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine whose `Caller` blocks. It never suspends, so this works inside a running loop too."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        value: _T = done.value
        return value
    coroutine.close()
    raise RuntimeError("A blocking call tried to suspend.")


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Any, _P], _T]:
    @functools.wraps(method)
    def call(self: Any, /, *positional: _P.args, **named: _P.kwargs) -> _T:
        return finish(method(self.core, *positional, **named))

    return call


class Session:
    """Python, R and Bash in one sandbox, keeping their state between cells."""

    def __init__(self, core: AsyncSession) -> None:
        self.core = core
        self.note = core.note

    run = blocking(AsyncSession.run)
    complete = blocking(AsyncSession.complete)
    upload = blocking(AsyncSession.upload)
    download = blocking(AsyncSession.download)
    list_files = blocking(AsyncSession.list_files)
    interrupt = blocking(AsyncSession.interrupt)
    reset = blocking(AsyncSession.reset)
    offer = blocking(AsyncSession.offer)
    notebook = blocking(AsyncSession.notebook)
    save_notebook = blocking(AsyncSession.save_notebook)
    close = blocking(AsyncSession.close)

    def __enter__(self) -> Self:
        finish(self.core.open())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Interpreter:
    """Runs cells, each in a fresh kernel and sandbox. Keywords are settings: see docs/settings.md."""

    def __init__(self, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._wrap(AsyncInterpreter(config=config, **settings))

    @classmethod
    def over(cls, core: AsyncInterpreter) -> Self:
        self = cls.__new__(cls)
        self._wrap(core)
        return self

    def _wrap(self, core: AsyncInterpreter) -> None:
        self.core = core
        core.caller.blocking = True

    run = blocking(AsyncInterpreter.run)
    warm = blocking(AsyncInterpreter.warm)
    offer = blocking(AsyncInterpreter.offer)
    close = blocking(AsyncInterpreter.close)

    def map(self, cells: Iterable[str | Mapping[str, Any]], **options: Any) -> Iterator[Result]:
        """Run many cells side by side, and yield their results in order."""
        results: Any = self.core.map(cells, **options)
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield finish(results.__anext__())
        finally:
            finish(results.aclose())

    def session(self, **options: Any) -> Session:
        """A sandbox that keeps its state between cells. It takes `files`, `tools`, `on_tool_call` and settings."""
        return Session(self.core.session(**options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_sharing = threading.Lock()


@functools.lru_cache(maxsize=4)
def _shared(
    settings: tuple[tuple[str, Any], ...], _variables: tuple[tuple[str, str], ...], _pid: int
) -> Interpreter:
    return Interpreter(**dict(settings))


def run(code: str, **options: Any) -> Result:
    """Run one cell in a fresh kernel and sandbox. It takes what `Interpreter` and its `run` take.

    Templates and spares are kept, so the next call is fast.
    """
    fixed = tuple(
        (name, options.pop(name)) for name in sorted({"config", *POOL_SETTINGS}.intersection(options))
    )
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith(ENV_PREFIX))
    with _sharing:
        box = _shared(fixed, variables, os.getpid())
    return box.run(code, **options)
