"""`kernelexec doctor`"""

from __future__ import annotations

import argparse
import platform
import sys
import time

from kernelexec import __version__
from kernelexec.api.blocking import Interpreter
from kernelexec.cli import options
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import size_text
from kernelexec.config import Settings
from kernelexec.errors import SandboxError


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
    offer = box.offer()
    healthy = True
    for language in offer.languages:
        started = time.perf_counter()
        result = box.run(LANGUAGES[language].prints_42, language=language)
        if language == offer.languages[0]:
            _row("runtime", result.environment["runtime"])
            _row("image", f"{result.environment['image']} in {offer.settings.cache_dir}")
            _limits(offer.settings, result.environment["limits"])
        works = result.stdout == "42\n"
        seconds = time.perf_counter() - started
        _row(language, f"ok, from cold in {seconds:.1f} s" if works else f"FAILED: {result.output}")
        healthy &= works
    return healthy


def _engines() -> None:
    try:
        from kernelexec.sandbox.containers.engine import advice, find_engine
    except ModuleNotFoundError:
        _row("engines", "not looked for; that needs: pip install 'kernelexec[docker]'")
        return
    for name in ("docker", "podman", "gvisor"):
        engine = find_engine(name)
        _row(name, f"answers at {engine.address}" if engine else advice(name))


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
