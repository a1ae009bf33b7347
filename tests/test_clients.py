"""Other projects' clients, unchanged, against a server. Some dial their vendors, so they get only loopback."""

import subprocess
import sys

import pytest
from loopback import isolated
from support import ROOT

SUITES = sorted((ROOT / "tests/clients").glob("test_*.py"))


@pytest.mark.long
@pytest.mark.timeout(1800)  # It runs a suite, each of whose tests has the usual limit.
@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.stem)
def test_an_outside_client_works(suite, box, request, tmp_path):
    if not request.config.option.clients:
        pytest.skip("needs the extra `clients`, and --clients")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-o",
        "addopts=",
        f"--basetemp={tmp_path}/own",
    ]
    done = subprocess.run(
        isolated("env", "-u", "PYTEST_ADDOPTS", *command, suite), capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
