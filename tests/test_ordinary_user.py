"""Under root, the sandbox's tests run again as an ordinary user. Under any other user, they already have."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT

USER = 43210
FILES = [
    "test_calls.py",
    "test_isolation.py",
    "test_limits.py",
    "test_sessions.py",
    "test_workdir.py",
    "test_mounts_and_packages.py",
]


@pytest.mark.long
@pytest.mark.timeout(1800)  # It runs a suite, each of whose tests has the usual limit.
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root, and setpriv from util-linux")
def test_the_sandbox_works_for_an_ordinary_user(box, request):
    if not request.config.option.ordinary_user:
        pytest.skip("it builds an image of its own; .ci/run passes --ordinary-user")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        os.chown(home, USER, USER)
        # Python or the checkout may be in a folder that is closed to others. In a mount namespace, an open
        # folder takes its place, with the same contents.
        needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)]
        closed = {folder for path in needed for folder in (path, *path.parents) if not folder.stat().st_mode & 0o001}
        script = ["set -e"]
        for number, folder in enumerate(sorted(closed)):
            script += [
                f"mkdir {home}/{number}",
                f"mount --rbind '{folder}' {home}/{number}",
                f"mount -t tmpfs -o mode=755 tmpfs '{folder}'",
            ]
            for name in {path.relative_to(folder).parts[0] for path in needed if folder in path.parents} or os.listdir(
                folder
            ):
                script += [
                    f"{'mkdir' if (folder / name).is_dir() else 'touch'} '{folder}/{name}'",
                    f"mount --rbind '{home}/{number}/{name}' '{folder}/{name}'",
                ]
        script.append(f'exec setpriv --reuid {USER} --regid {USER} --clear-groups "$@"')
        tests = [f"{ROOT}/tests/behaviour/{name}" for name in FILES]
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-x",
            "-p",
            "no:cacheprovider",
            "-k",
            "bubblewrap",
            f"--basetemp={home}/tmp",
            *tests,
        ]
        env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "KERNELEXEC_"))}
        done = subprocess.run(
            ["unshare", "-m", "sh", "-c", "\n".join(script), "-", *command],
            cwd=home,
            env=env | {"HOME": home},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
        assert list(Path(home).glob(".cache/kernelexec/images/standard-*"))
