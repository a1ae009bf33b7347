"""The blocking interface. Each method is the async one, run to its end on the caller's thread."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.api.options import AttachOptions, CallOptions, MapOptions, RunOptions
from kernelexec.api.portal import run_without_loop
from kernelexec.api.session import AsyncSession
from kernelexec.config import ENV_PREFIX
from kernelexec.config.keywords import InterpreterKeywords, StrPath
from kernelexec.config.scope import Layer
from kernelexec.config.settings import names_in
from kernelexec.result import Lost, Result

_P = ParamSpec("_P")
_T = TypeVar("_T")
_SHARED_INTERPRETERS = 4


def _blocking(method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]) -> Callable[Concatenate[Any, _P], _T]:
    @functools.wraps(method)
    def call(self: Any, /, *positional: _P.args, **named: _P.kwargs) -> _T:
        return run_without_loop(method(self.aio, *positional, **named))

    return call


class Session:
    """Python, R and Bash in one sandbox, keeping their state between cells.

    `Interpreter.session` makes one. The languages share the workspace, and each keeps its own
    variables. It is safe to share between threads. Once it is closed or lost, its methods raise `ClosedError`.

    Example:
        >>> with kernelexec.Interpreter() as box, box.session(files={"n.txt": "6"}) as session:
        ...     session.run("n <- scan('n.txt', quiet = TRUE)", language="r").status
        ...     session.run("n * 7", language="r").output
        'ok'
        '[1] 42\\n'
    """

    def __init__(self, aio: AsyncSession) -> None:
        self.aio = aio

    open = _blocking(AsyncSession.open)
    run = _blocking(AsyncSession.run)
    complete = _blocking(AsyncSession.complete)
    inspect = _blocking(AsyncSession.inspect)
    install = _blocking(AsyncSession.install)
    upload = _blocking(AsyncSession.upload)
    download = _blocking(AsyncSession.download)
    list_files = _blocking(AsyncSession.list_files)
    interrupt = _blocking(AsyncSession.interrupt)
    reset = _blocking(AsyncSession.reset)
    finish = _blocking(AsyncSession.finish)
    save = _blocking(AsyncSession.save)
    offer = _blocking(AsyncSession.offer)
    notebook = _blocking(AsyncSession.notebook)
    save_notebook = _blocking(AsyncSession.save_notebook)
    close = _blocking(AsyncSession.close)

    @property
    def id(self) -> str:
        """What `attach` finds this session by. Whoever has it can use the session. Reading it opens the session."""
        return self.aio.id

    @property
    def lost(self) -> list[Lost]:
        """What did not come along when this was resumed, forked or last revived. Reading it wakes the session."""
        return self.aio.lost

    def fork(self, count: int = 1) -> list[Session]:
        """Return `count` new sessions that start as this one is, once any running cell has ended.

        Each has its own sandbox, with this one's settings and tools, and outlives it.

        Raises:
            CapacityError: That many more sessions cannot be open. None was made.
            SnapshotError: The state is over `max_snapshot_bytes`, or cannot be written.
            InputError: The session has a `workdir`.
        """
        return list(map(Session, run_without_loop(self.aio.fork(count))))

    def note(self, markdown: str) -> None:
        """Add a Markdown cell to the notebook, after the cells so far."""
        self.aio.note(markdown)

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Interpreter:
    """Runs cells, each in a fresh kernel and sandbox, and keeps spares ready for the next.

    It is safe to share between threads, and works inside a running event loop.

    Args:
        config: A TOML file of settings. By default, the one that `KERNELEXEC_CONFIG` names.
        **settings: These win over `KERNELEXEC_*` and the file. docs/settings.md explains each.

    Raises:
        InputError: A setting is bad.
        SandboxError: This system is not Linux.

    Example:
        >>> with Interpreter(memory="1GiB") as box:
        ...     box.run("echo $((6 * 7))", language="bash").stdout
        '42\\n'
    """

    def __init__(self, *, config: StrPath | None = None, **settings: Unpack[InterpreterKeywords]) -> None:
        self._wrap(AsyncInterpreter(config=config, **settings))

    @classmethod
    def over(cls, aio: AsyncInterpreter) -> Self:
        """The blocking form of `aio`, which can no longer be awaited after this."""
        self = cls.__new__(cls)
        self._wrap(aio)
        return self

    def _wrap(self, aio: AsyncInterpreter) -> None:
        self.aio = aio
        aio.portal.is_blocking = True

    run = _blocking(AsyncInterpreter.run)
    warm = _blocking(AsyncInterpreter.warm)
    offer = _blocking(AsyncInterpreter.offer)
    sessions = _blocking(AsyncInterpreter.sessions)
    close = _blocking(AsyncInterpreter.close)

    def map(self, cells: Iterable[str | Mapping[str, Any]], **options: Unpack[MapOptions]) -> Iterator[Result]:
        """Run many cells side by side, each as `run` would, and yield their results in order.

        Args:
            cells: Each is code, or a mapping of `code` and keywords for that cell. They are read as needed.
            **options: Keywords of `run` for every cell, but not `on_output`.
        """
        results = self.aio.map(cells, **options)
        try:
            while True:
                yield run_without_loop(results.__anext__())
        except StopAsyncIteration:
            return
        finally:
            run_without_loop(results.aclose())

    def session(self, **options: Unpack[CallOptions]) -> Session:
        """Make a session: one sandbox that keeps its files and variables between cells.

        It opens on entering `with`, or on first use.

        Args:
            **options: `files`, `tools`, `on_tool_call` and settings, as for `run`. They hold for every cell.
        """
        return Session(self.aio.session(**options))

    def resume(self, snapshot: StrPath, **options: Unpack[CallOptions]) -> Session:
        """Open a new session from a snapshot.

        Args:
            snapshot: What `Session.save` returned, or its path. The file is only read, and can be resumed again.
            **options: As for `session`. A snapshot brings no settings, variables of `env` or tools.

        Raises:
            SnapshotError: The file is missing, damaged or too large, or its files do not fit the limits.
            PackageError: Its extra packages could not be installed.
        """
        return Session(self.aio.resume(snapshot, **options)).__enter__()

    def attach(self, session_id: str, **options: Unpack[AttachOptions]) -> Session:
        """Return the session that has this id, whether it is awake or parked.

        Args:
            session_id: Its `Session.id`, from this process, an earlier one, or any client of the same server.
            **options: `env`, `tools` and `on_tool_call`, which are never stored. They hold once it is next revived.

        Raises:
            ClosedError: It has been closed, has expired, or never was.
        """
        return Session(self.aio.attach(session_id, **options)).__enter__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_sharing = threading.Lock()


@functools.lru_cache(maxsize=_SHARED_INTERPRETERS)
def _shared_interpreter(settings: tuple[tuple[str, Any], ...], _variables: object, _pid: int) -> Interpreter:
    """The last two arguments only tell the interpreters apart."""
    return Interpreter(**dict(settings))


def run(code: str, **options: Unpack[RunOptions]) -> Result:
    """Run one cell in a fresh kernel and sandbox, with no interpreter to look after.

    An interpreter is kept for the life of the process, so the next call is fast.

    Args:
        code: The cell's text.
        **options: What `Interpreter` takes, and what its `run` takes, such as `language`, `files` and `timeout`.

    Returns:
        The result, whatever the cell did. The errors are those of `Interpreter.run`.

    Example:
        >>> run("wc -l < in.csv", language="bash", files={"in.csv": "a\\nb\\n"}).stdout
        '2\\n'
    """
    for_call: dict[str, Any] = dict(options)
    interpreter_names = [name for name in ("config", *names_in(Layer.INTERPRETER)) if name in for_call]
    for_interpreter = tuple((name, for_call.pop(name)) for name in interpreter_names)
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith(ENV_PREFIX))
    with _sharing:
        box = _shared_interpreter(for_interpreter, variables, os.getpid())
    return box.run(code, **for_call)
