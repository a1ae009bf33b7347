"""`kernelexec image`"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
from pathlib import Path

from ..blocking import Interpreter
from ..config import Settings, load_settings, size_text
from ..errors import InputError
from ..images import store
from ..images.lock import write_lock
from ..images.spec import load_spec
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    summaries = {
        "build": "build an image now, instead of on first use",
        "list": "list the built images",
        "prune": "remove downloads, and images whose spec has changed or gone",
        "lock": "solve a spec, and write its lock beside it",
    }
    for name, summary in summaries.items():
        action = actions.add_parser(name, help=summary, description=summary)
        if name in ("build", "lock"):
            action.add_argument("image", nargs="?", metavar="IMAGE", help="standard, slim, or a spec's path")
        if name == "prune":
            action.add_argument("--all", action="store_true", help="remove every image that is not in use")
        options.add_settings(action, only=("cache_dir", "conda_mirror", "runtime"))


def _is_current(folder: Path, spec: Path) -> bool:
    with contextlib.suppress(InputError):
        # A built-in image stays current when another install of kernelexec has built it.
        source = spec.stem if spec.parent.name == "sandbox_images" else str(spec)
        return store.image_id(load_spec(source)) == folder.name
    return False


def _list(settings: Settings) -> None:
    images = store.built_images(settings.cache_dir)
    for folder, spec in images.items():
        state = "current" if _is_current(folder, spec) else "outdated"
        size = sum(path.lstat().st_size for path in folder.rglob("*"))
        print(f"{folder.name:32} {size_text(size):>10}  {state:8}  {folder}")
    if not images:
        print(f"No image is built in {settings.cache_dir}.")


def main(arguments: argparse.Namespace) -> int:
    given = options.given_settings(arguments)
    settings = load_settings(**given)
    if arguments.action == "build":
        with Interpreter(**given, spares=0) as box:
            print(f"{box.run('pass', language='python').raise_for_status().environment['image']} is ready.")
    elif arguments.action == "lock":
        from ..images.conda import solve

        spec = load_spec(settings.image)
        print(f"Wrote {write_lock(spec, asyncio.run(solve(spec, settings.conda_mirror)))}")
    elif arguments.action == "list":
        _list(settings)
    else:
        images = store.built_images(settings.cache_dir)
        keep = {
            folder.name for folder, spec in images.items() if not arguments.all and _is_current(folder, spec)
        }
        removed = store.prune(settings.cache_dir, keep)
        print(f"Removed {', '.join([*removed, 'the downloaded packages'])}.")
    return 0
