"""Finds the command, and turns errors into messages and exit codes."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import sys
from typing import NoReturn

from kernelexec import __version__
from kernelexec.cli import logs
from kernelexec.common.text import plain
from kernelexec.errors import InputError, KernelExecError

_COMMANDS = {
    "run": "run a cell in a fresh sandbox",
    "replay": "run a notebook in a sandbox, and write or check the executed copy",
    "image": "build, list, prune or lock images",
    "doctor": "start a sandbox, and report what works and how to fix what does not",
    "install-kernels": "register sandboxed kernels with Jupyter",
    "mcp": "serve the code tool over MCP on stdio",
    "serve": "serve the interpreter over HTTP",
}
BAD_INPUT, CANNOT_RUN, INTERRUPTED, READER_GONE = 2, 125, 130, 141
_NEED_ANOTHER_RUNTIME = {
    "-h",
    "--help",
    "--url",
    "--image",
    "--runtime",
    "--mount",
    "--workdir",
    "--cpus",
    "--cache-dir",
}
_EXTRAS = {  # By the module that they bring.
    "mcp": "mcp",
    "fastapi": "server",
    "uvicorn": "server",
    "httptools": "server",
    "prometheus_client": "server",
    "websockets": "server",
    "ray": "ray",
}


def _make_head_start(words: list[str]) -> None:
    """For `kernelexec run`. The words are not parsed yet, and a wrong guess costs only some CPU."""
    if sys.platform != "linux" or any(word.partition("=")[0] in _NEED_ANOTHER_RUNTIME for word in words):
        return
    from kernelexec.common.languages import PYTHON, find_language, language_of_file
    from kernelexec.sandbox.bubblewrap import head_start

    named = (find_language(word) or language_of_file(os.path.splitext(word)[1]) for word in words)
    head_start.begin(next(filter(None, named), PYTHON).name)


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["run"]:
        _make_head_start(words[1:])
    parser = argparse.ArgumentParser(
        "kernelexec", description="Run Python, R and Bash in fresh, sandboxed Jupyter kernels."
    )
    parser.add_argument("--version", action="version", version=f"kernelexec {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"kernelexec.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            logs.add_argument(command, default="info" if name == "serve" else "warning")
    # argparse would share what follows `--` out among the other arguments.
    end = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.after_dashes = words[end + 1 :]
    logs.start(arguments.log_level)
    code: int = module.main(arguments)
    sys.stdout.flush()
    return code


def _complain(message: object) -> None:
    print(f"kernelexec: {plain(str(message))}", file=sys.stderr)


def main() -> NoReturn:
    gc.set_threshold(50_000)  # Most of a short run is imports, and collecting during them finds nothing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os._exit(READER_GONE)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        if extra == "mcp" and sys.argv[1] == "serve":
            extra = "server"
        _complain(f"This command needs: pip install 'kernelexec[{extra}]'")
        code = CANNOT_RUN
    except (KernelExecError, OSError) as error:
        _complain(error)
        code = BAD_INPUT if isinstance(error, InputError) else CANNOT_RUN
    gc.freeze()  # Which spares the exit a last collection.
    sys.exit(code)
