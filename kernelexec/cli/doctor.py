"""`kernelexec doctor`"""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
import time

from kernelexec import __version__
from kernelexec.api.blocking import Interpreter
from kernelexec.cli import options
from kernelexec.common.languages import LANGUAGES
from kernelexec.common.sizes import size_text
from kernelexec.config import Settings
from kernelexec.errors import InputError, SandboxError
from kernelexec.sandbox import apparmor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--install-apparmor",
        nargs="?",
        const="",
        metavar="USER",
        help="first let this user, or USER, make sandboxes where AppArmor blocks that (it runs sudo)",
    )
    options.add_settings(parser)


def _install_apparmor(user_name: str) -> None:
    import pwd

    from kernelexec.sandbox.bubblewrap.outer import UNPRIVILEGED_USER

    try:
        account = pwd.getpwnam(user_name) if user_name else pwd.getpwuid(os.geteuid())
    except KeyError:
        raise InputError(f"There is no user {user_name or os.geteuid()}.") from None
    group = account.pw_gid if account.pw_uid else UNPRIVILEGED_USER
    script = apparmor.install_script(account.pw_uid, group)
    print(
        f"Anyone in the group {group} will be able to run {apparmor.program_for(account.pw_uid)}, and through it to "
        "run any program with the capabilities of a user namespace. For them, that lifts the restriction.\n"
        f"Running as root:\n\n{script}",
        flush=True,
    )
    if subprocess.run([*(["sudo"] if os.geteuid() else []), "sh", "-ec", script]).returncode:
        raise SandboxError("The profile was not installed. The lines above say why.")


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
    _row("", f"{size_text(settings.total_memory or 0)} of memory for all sandboxes together")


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
    if arguments.install_apparmor is not None:
        _install_apparmor(arguments.install_apparmor)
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
