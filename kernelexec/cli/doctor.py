"""`kernelexec doctor`"""

from __future__ import annotations

import argparse
import platform
import sys
import time

from .. import __version__
from ..blocking import Interpreter
from ..config import Settings, size_text
from ..errors import SandboxError
from . import options

_PROBES = {"python": "print(6 * 7)", "r": "writeLines(format(6 * 7))", "bash": "echo $((6 * 7))"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)


def _row(label: str, text: object) -> None:
    print(f"{label:10} {text}", flush=True)


def _limits(settings: Settings, enforcement: str) -> None:
    _row(
        "limits",
        f"memory {size_text(settings.memory)}, {settings.processes} processes, {settings.cpus} CPUs: by {enforcement}",
    )
    _row("", f"disk {size_text(settings.disk)}, {settings.max_files:,} files: by tmpfs")
    _row("", f"{settings.open_files} open files: by rlimit")
    _row("pool", f"{settings.concurrency} cells at once, {settings.queue_size} waiting")


def _examine(box: Interpreter) -> bool:
    offer, healthy = box.offer(), True
    for language in offer.languages:
        started = time.perf_counter()
        result = box.run(_PROBES[language], language=language)
        if language == offer.languages[0]:
            _row("runtime", result.environment["runtime"])
            _row("image", f"{result.environment['image']} in {offer.settings.cache_dir}")
            _limits(offer.settings, result.environment["limits"])
        works = result.stdout == "42\n"
        _row(
            language,
            f"ok, from cold in {time.perf_counter() - started:.1f} s"
            if works
            else f"FAILED: {result.output}",
        )
        healthy &= works
    return healthy


def _engines() -> None:
    try:
        from ..sandbox import engine
    except ModuleNotFoundError:
        return _row("engines", "not looked for; that needs: pip install 'kernelexec[docker]'")
    for name in ("docker", "podman", "gvisor"):
        found = engine.find(name)
        _row(
            name,
            f"answers at {found.address}"
            if found
            else engine.advice(name).removeprefix("Cannot create a sandbox: "),
        )


def main(arguments: argparse.Namespace) -> int:
    given = options.given_settings(arguments)
    given["spares"] = 0
    _row(
        "kernelexec",
        f"{__version__} on Python {platform.python_version()}, {platform.system()} {platform.release()}",
    )
    try:
        with Interpreter(**given) as box:
            healthy = _examine(box)
    except SandboxError as error:
        _row("PROBLEM", error)
        healthy = False
    if sys.platform == "linux":
        _engines()
    print("Everything works." if healthy else "Cells cannot run until the problem above is fixed.")
    return 0 if healthy else 1
