"""The steps that make an image out of a spec."""

from __future__ import annotations

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from kernelexec.errors import ImageError
from kernelexec.images import rootfs
from kernelexec.images.index import readable_output, with_index
from kernelexec.images.lock import Package
from kernelexec.images.program import GUEST_SOURCE, GUEST_TARGET, Program, Runner, guest_command
from kernelexec.images.record import record_of
from kernelexec.images.spec import Spec
from kernelexec.images.staging import make_folder

_log = logging.getLogger(__name__)


def build_image(spec: Spec, draft: Path, cache: Path, mirror: str | None, run: Runner, lock: int) -> None:
    print(f"Building the sandbox image '{spec.name}' in {cache}. This happens once.", file=sys.stderr)
    root = draft / "root"
    job = {"spec": str(spec.path), "prefix": str(root / "usr"), "cache": str(cache / "conda"), "mirror": mirror}
    try:
        packages = run_installer(job, lock)
    except ImageError as error:
        raise ImageError(f"Cannot build the image '{spec.name}': {error}") from None
    if not spec.is_trusted:
        rootfs.remove_outward_links(root / "usr")
    rootfs.complete(root)
    if spec.optional_pip:
        exit_code, output = run(_pip_install(root, "--no-deps", "--only-binary=:all:", "--", *spec.optional_pip))
        if exit_code:
            print(f"Going on without {', '.join(spec.optional_pip)}:\n{readable_output(output)}", file=sys.stderr)
    for label, program in _finishing_steps(spec, root).items():
        print(f"{label}...", file=sys.stderr)
        exit_code, output = run(program)
        if exit_code:
            raise ImageError(f"Cannot build the image '{spec.name}':\n{readable_output(output)}")
    make_folder(draft / "packages")
    (draft / "image.json").write_text(json.dumps({"spec": str(spec.path), "record": record_of(spec, packages)}))


def run_installer(job: dict[str, Any], lock: int) -> list[Package]:
    """Run conda.py, whose `_do` says what a job holds. Return the packages that it has installed or solved."""
    installer = subprocess.run(
        [sys.executable, "-m", "kernelexec.images.conda"],
        input=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        cwd=GUEST_SOURCE.parent.parent,
        pass_fds=[lock],  # The installer holds the lock too, in case it outlives this process.
        umask=0o022,
    )
    if not installer.stdout:
        raise ImageError(f"the installer ended with {installer.returncode}")
    report = json.loads(installer.stdout)
    if "error" in report:
        raise ImageError(readable_output(report["error"]))
    packages: list[Package] = report["packages"]
    return packages


def _pip_install(root: Path, *arguments: str) -> Program:
    command = ["uv", "pip", "install", "--system", "--no-cache", "--link-mode=copy", *arguments]
    return with_index(Program(root, command, writable={"/usr": root / "usr"}))


def _finishing_steps(spec: Spec, root: Path) -> dict[str, Program]:
    writable = {"/usr": root / "usr"}
    steps = {}
    if spec.pip:
        steps["Installing pip packages"] = _pip_install(root, "--", *spec.pip)
    finish = guest_command("finish_image", "-B")
    steps["Compiling and indexing fonts"] = Program(root, finish, {GUEST_TARGET: GUEST_SOURCE}, writable)
    return steps


def compile_guest(root: Path, draft: Path, run: Runner) -> None:
    """Copy guest/, and give it bytecode for the image's Python: its own, and that of what it imports."""
    shutil.copytree(GUEST_SOURCE, draft, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    command = ["python", "-m", "compileall", "-q", GUEST_TARGET]
    exit_code, output = run(Program(root, command, writable={GUEST_TARGET: draft}))
    if exit_code:
        raise ImageError(f"Cannot prepare the image {root.parent.name}:\n{readable_output(output)}")
    exit_code, _ = run(Program(root, guest_command("make_bundle"), writable={GUEST_TARGET: draft}))
    if exit_code:
        _log.info("The image %s could not bundle its modules, so its kernels start more slowly", root.parent.name)
