"""The settings as flags, made from the model so that the two cannot differ."""

from __future__ import annotations

import argparse
import contextlib
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from ..blocking import Interpreter
from ..config import POOL_SETTINGS, Settings, read_text
from ..errors import InputError
from ..interpreter import AsyncInterpreter

_PAIRS = {"env": ("--env", "NAME=VALUE"), "mounts": ("--mount", "TARGET=FOLDER")}
_LISTS = {"packages": ("--package", "REQUIREMENT"), "allow_hosts": ("--allow-host", "HOST")}


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return name, value


def add_settings(parser: argparse.ArgumentParser, only: tuple[str, ...] = ()) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also read from KERNELEXEC_<NAME>, and from the --config file."
    )
    group.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for name in only or Settings.model_fields:
        field = Settings.model_fields[name]
        flags, options = [f"--{name.replace('_', '-')}"], dict[str, Any](dest=name, help=field.description)
        if repeated := _PAIRS.get(name) or _LISTS.get(name):
            flags = list(dict.fromkeys([repeated[0], *flags]))
            options |= {"action": "append", "metavar": repeated[1], "type": pair if name in _PAIRS else str}
        elif field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = name.rpartition("_")[2].upper()
        group.add_argument(*(["-l"] if name == "language" else []), *flags, **options)
    if not only:
        group.add_argument(
            "-r", "--requirements", metavar="FILE", type=Path, help="a file of extra pip requirements"
        )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name, None) for name in ("config", *Settings.model_fields)}
    if path := getattr(arguments, "requirements", None):
        values["packages"] = [*(values["packages"] or ()), read_text(path)]
    return {
        name: dict(value) if name in _PAIRS else value for name, value in values.items() if value is not None
    }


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
        name, path = (
            pair(text) if "=" in text and not os.path.exists(text) else (Path(text).absolute().name, text)
        )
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


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", help="use `kernelexec serve` at this URL, with the token in KERNELEXEC_TOKEN"
    )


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
        raise InputError(
            f"Cannot load a --tool: {error}. Its module must be installed, or on PYTHONPATH."
        ) from None


def open_core(arguments: argparse.Namespace, **defaults: Any) -> AsyncInterpreter:
    """`defaults` are what the command would choose, unless a flag says otherwise."""
    settings = given_settings(arguments)
    if arguments.url:
        from ..remote import connect_async

        wanted = {name: value for name, value in defaults.items() if name not in POOL_SETTINGS}
        return connect_async(arguments.url, **wanted | settings)
    return AsyncInterpreter(**defaults | settings)


def open_interpreter(arguments: argparse.Namespace, **defaults: Any) -> Interpreter:
    return Interpreter.over(open_core(arguments, **defaults))
