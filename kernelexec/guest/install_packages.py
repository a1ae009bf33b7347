"""Runs uv to resolve or install extra packages. Only wheels, so no package's code runs."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

_TARGET = Path("/opt/packages")


def _uv(*arguments: str) -> None:
    options = ["--quiet", "--only-binary=:all:", "--python", sys.executable, "--cache-dir=/work/cache"]
    if code := subprocess.run(["uv", "pip", *arguments, *options], cwd="/work").returncode:
        sys.exit(code)


def _resolve() -> None:
    present = {
        f"{re.sub(r'[-_.]+', '-', package.name).lower()}=={package.version}"
        for package in importlib.metadata.distributions()
    }
    # uv prefers the versions that it finds in its output file, so what the image has is kept if it can be.
    resolved = Path("/work/resolved.txt")
    resolved.write_text("\n".join(present))
    _uv("compile", "wanted.txt", "--no-header", "--no-annotate", "--output-file", str(resolved))
    pins = [line for line in resolved.read_text().splitlines() if re.fullmatch(r"[\w.-]+==\S+", line)]
    (_TARGET / "pins.txt").write_text("\n".join(pin for pin in pins if pin not in present))


def main() -> None:
    os.umask(0o022)
    step, *requirements = sys.argv[1:]
    Path("/work/wanted.txt").write_text("\n".join(requirements))
    if step == "resolve":
        _resolve()
    else:
        _uv(
            "install",
            "-r",
            "wanted.txt",
            "--no-deps",
            "--compile-bytecode",
            "--link-mode=copy",
            f"--target={_TARGET}",
        )
