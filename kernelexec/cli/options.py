"""The settings as flags, made from the model so that the two cannot differ."""

from __future__ import annotations

import argparse
import contextlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

from kernelexec.api.blocking import Interpreter
from kernelexec.api.interpreter import AsyncInterpreter
from kernelexec.common.reading import read_text
from kernelexec.config import Settings, load_settings
from kernelexec.config.scope import Layer
from kernelexec.config.settings import IDLE_SECONDS, SCOPES, without_none
from kernelexec.errors import InputError

_PATHS_SHOWN = 20


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return name, value


def add_settings(parser: argparse.ArgumentParser, only: tuple[str, ...] = (), **extra: dict[str, Any]) -> None:
    """`extra` has further keywords of `add_argument`, by a setting's name."""
    group = parser.add_argument_group(
        "settings", "Each is also read from KERNELEXEC_<NAME>, and from the --config file."
    )
    group.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for name in only or SCOPES:
        flags, options = _flag_for(name)
        group.add_argument(
            *flags, dest=name, help=Settings.model_fields[name].description, **options, **extra.get(name, {})
        )
    if not only:
        group.add_argument("-r", "--requirements", metavar="FILE", type=Path, help="a file of extra pip requirements")


def _is_table(name: str) -> bool:
    return name in SCOPES and get_origin(Settings.model_fields[name].annotation) is dict


def _flag_for(name: str) -> tuple[list[str], dict[str, Any]]:
    """A setting's flags, and its keywords for `add_argument`."""
    flag = f"--{name.replace('_', '-')}"
    repeated = SCOPES[name].repeated_flag
    if repeated:
        singular, form = repeated
        flags = [flag] if singular == flag else [singular, flag]
        return flags, {"action": "append", "metavar": form, "type": pair if _is_table(name) else str}
    if Settings.model_fields[name].annotation is bool:
        return [flag], {"action": argparse.BooleanOptionalAction}
    return ["-l", flag] if name == "language" else [flag], {"metavar": name.rpartition("_")[2].upper()}


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = without_none({name: getattr(arguments, name, None) for name in ("config", *SCOPES)})
    if getattr(arguments, "requirements", None):
        given["packages"] = [*given.get("packages", ()), read_text(arguments.requirements)]
    return {name: dict(value) if _is_table(name) else value for name, value in given.items()}


def local_workdir(arguments: argparse.Namespace) -> Path | None:
    """A server's workdir does not count, as its files are not on this machine."""
    return None if arguments.url else load_settings(**given_settings(arguments)).workdir


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--file",
        action="append",
        default=[],
        dest="files",
        metavar="[NAME=]PATH",
        help="put a file or folder in the workspace",
    )


def given_files(arguments: argparse.Namespace) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for text in arguments.files:
        is_renamed = "=" in text and not os.path.exists(text)
        name, path = pair(text) if is_renamed else (Path(text).absolute().name, text)
        if files.setdefault(name, Path(path)) != Path(path):
            raise InputError(f"Two files would both be {name!r}. Rename one with --file NAME=PATH.")
    return files


def check_writable(path: Path, *, is_folder: bool) -> None:
    """Fail before any cell runs, and not after."""
    nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
    must_be_folder = is_folder or nearest != path.absolute()
    if nearest.is_dir() != must_be_folder or not os.access(nearest, os.W_OK):
        raise InputError(
            f"Cannot write to {path}: {nearest} is not a writable {'folder' if must_be_folder else 'file'}."
        )


def tell_of_saved(paths: Sequence[Path]) -> None:
    for path in map(str, paths[:_PATHS_SHOWN]):
        print(f"Saved {path if path.isprintable() else ascii(path)}", file=sys.stderr)
    if len(paths) > _PATHS_SHOWN:
        print(f"Saved {len(paths) - _PATHS_SHOWN:,} more in {os.path.commonpath(paths)}", file=sys.stderr)


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="use `kernelexec serve` at this URL, with the token in KERNELEXEC_TOKEN")


def add_tools(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tool",
        action="append",
        default=[],
        dest="tools",
        metavar="MODULE:FUNCTION",
        help="a function that cells may call",
    )


def given_tools(arguments: argparse.Namespace) -> list[Any]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Stdout may be MCP's.
            return [pkgutil.resolve_name(name) for name in arguments.tools]
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load a --tool: {error}. Its module must be installed, or on PYTHONPATH.") from None


def add_parking(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--park",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="park idle sessions, in the user's state folder unless --state-dir is given (default: on)",
    )


def parking_defaults(arguments: argparse.Namespace, command: str) -> dict[str, Any]:
    """For a command whose sessions are opened by others, and so must not stay open for ever."""
    from platformdirs import user_state_path

    settings = load_settings(**given_settings(arguments))
    defaults: dict[str, Any] = {"idle_timeout": settings.idle_timeout or IDLE_SECONDS}
    if settings.state_dir and not arguments.park:
        raise InputError("--no-park cannot be used with state_dir, which turns parking on.")
    if settings.state_dir or not arguments.park:
        return defaults
    folder = user_state_path("kernelexec") / command
    try:
        check_writable(folder, is_folder=True)
    except (InputError, OSError) as error:
        print(f"Idle sessions will be closed instead of parked. {error} Choose a --state-dir.", file=sys.stderr)
        return defaults
    return defaults | {"state_dir": folder}


def open_async_interpreter(arguments: argparse.Namespace, **defaults: Any) -> AsyncInterpreter:
    """`defaults` are what the command would choose, unless a flag says otherwise."""
    settings = given_settings(arguments)
    if arguments.url:
        from kernelexec.api.connecting import connect_async

        wanted = {name: value for name, value in defaults.items() if SCOPES[name].layer is not Layer.INTERPRETER}
        return connect_async(arguments.url, **wanted | settings)
    return AsyncInterpreter(**defaults | settings)


def open_interpreter(arguments: argparse.Namespace, **defaults: Any) -> Interpreter:
    return Interpreter.over(open_async_interpreter(arguments, **defaults))
