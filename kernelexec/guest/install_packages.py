"""Runs uv to resolve or install extra packages. Only wheels, so no package's code runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

_TARGET = Path("/opt/packages")
_INSTALL = (
    "uv",
    "pip",
    "install",
    "--only-binary=:all:",
    "--python",
    sys.executable,
    "--cache-dir=/work/cache",
)


def main() -> None:
    os.umask(0o022)
    step, *requirements = sys.argv[1:]
    # A dry run on the image's own environment keeps what is there, unless it has to change.
    options = ["--dry-run"] if step == "resolve" else ["--no-deps", "--compile-bytecode", f"--target={_TARGET}"]
    if os.environ.get("KERNELEXEC_NO_INDEX"):
        options.append("--no-index")
    done = subprocess.run([*_INSTALL, *options, "--", *requirements], cwd="/work", stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(re.sub(r"(?m)^Using Python .*\n", "", done.stderr))
    if step == "resolve":
        (_TARGET / "pins.txt").write_text("\n".join(re.findall(r"(?m)^ \+ ([\w.-]+==\S+)$", done.stderr)))
