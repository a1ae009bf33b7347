"""`kernelexec image`"""

from __future__ import annotations

import argparse
import asyncio
import sys
from pathlib import Path
from typing import Any

from kernelexec.api.blocking import Interpreter
from kernelexec.cli import logs, options
from kernelexec.common.sizes import size_text
from kernelexec.config import Settings, load_settings
from kernelexec.errors import InputError
from kernelexec.images import store
from kernelexec.images.lock import read_lock, write_lock
from kernelexec.images.spec import load_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    summaries = {
        "build": "build an image now, instead of on first use, and write its lock",
        "list": "list the built images",
        "prune": "remove downloads, and images whose spec has changed or gone",
        "lock": "solve a spec, and write its lock beside it",
    }
    for name, summary in summaries.items():
        action = actions.add_parser(name, help=summary, description=summary)
        if name in ("build", "lock"):
            action.add_argument("image", nargs="?", metavar="IMAGE", help="standard, slim, full, or a spec's path")
        if name == "prune":
            action.add_argument("--all", action="store_true", help="remove every image that is not in use")
        options.add_settings(action, only=("cache_dir", "conda_mirror", "runtime"))
        logs.add_argument(action, default=argparse.SUPPRESS)


def _is_current(folder: Path, spec: Path) -> bool:
    # A built-in image stays current when another install of kernelexec has built it.
    source = spec.stem if spec.parent.name == "sandbox_images" else str(spec)
    try:
        return store.image_id(load_spec(source)) == folder.name
    except InputError:  # Its spec has gone, or is broken.
        return False


def _list(settings: Settings) -> None:
    images = store.built_images(settings.cache_dir)
    for folder, spec in images.items():
        state = "current" if _is_current(folder, spec) else "outdated"
        size = sum(path.lstat().st_size for path in folder.rglob("*"))
        print(f"{folder.name:32} {size_text(size):>10}  {state:8}  {folder}")
    if not images:
        print(f"No image is built in {settings.cache_dir}.")


def _build(given: dict[str, Any], settings: Settings) -> None:
    spec = load_spec(settings.image)
    if not spec.is_built_in and read_lock(spec) is None:
        try:
            _lock(settings)
        except OSError as error:  # The image is still worth having.
            print(f"Cannot write the lock beside {spec.path}: {error.strerror}.", file=sys.stderr)
    with Interpreter(**given, spares=0) as box:
        result = box.run("pass", language="python").raise_for_status()
    print(f"{result.environment['image']} is ready.")


def _lock(settings: Settings) -> None:
    from kernelexec.images.conda import solve  # Rattler is slow to import.

    spec = load_spec(settings.image)
    packages = asyncio.run(solve(spec, settings.conda_mirror))
    print(f"Wrote {write_lock(spec, packages)}")


def _prune(settings: Settings, *, everything: bool) -> None:
    images = store.built_images(settings.cache_dir)
    current = {folder.name for folder, spec in images.items() if _is_current(folder, spec)}
    removed = store.prune(settings.cache_dir, keep=set() if everything else current)
    print(f"Removed {', '.join([*removed, 'the downloaded packages'])}.")


def main(arguments: argparse.Namespace) -> int:
    given = options.given_settings(arguments)
    settings = load_settings(**given)
    if arguments.action == "build":
        _build(given, settings)
    elif arguments.action == "lock":
        _lock(settings)
    elif arguments.action == "list":
        _list(settings)
    else:
        _prune(settings, everything=arguments.all)
    return 0
