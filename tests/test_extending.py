"""The steps in docs/architecture.md, followed in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PERL_RECORD = """
PERL = Language(
    name="perl", title="Perl", aliases=("pl",), suffixes=(".pl",), conda_package="perl", program="perl",
    prints_42='print 6 * 7, "\\\\n"', tool_usage="not yet.", notebook=BASH.notebook,
)
LANGUAGES = {language.name: language for language in (PYTHON, R, BASH, PERL)}
"""
PERL_KERNEL = """
import subprocess
from ..base import CellKernel, Outcome

class PerlKernel(CellKernel):
    implementation = "perl"

    def run_cell(self, cell):
        self.started()
        return Outcome(subprocess.call(["perl", cell.path]))

def create():
    return PerlKernel()
"""
SETTING = """
    greeting_chars: Annotated[int, _RESULT_LIMIT] = Field(default=5, description="size of a greeting")
    # The pool.
"""
ASK_A_SERVER = """
import json, kernelexec
from kernelexec.server.app import create_app
from starlette.testclient import TestClient
with TestClient(create_app(kernelexec.AsyncInterpreter(), "t"), headers={"Authorization": "Bearer t"}) as client:
    lower, higher = (client.post("/v1/offer", json={"greeting_chars": n}) for n in (3, 9))
print(json.dumps([lower.json()["settings"]["greeting_chars"], higher.status_code]))
"""


@pytest.fixture
def package(tmp_path):
    shutil.copytree(ROOT / "sandbox_images", tmp_path / "sandbox_images")
    return shutil.copytree(ROOT / "kernelexec", tmp_path / "kernelexec")


def edit(path, pattern, text):
    source, count = re.subn(pattern, lambda _: text, path.read_text())
    assert count == 1
    path.write_text(source)


def python(package, *words):
    done = subprocess.run([sys.executable, *words], cwd=package.parent, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.stdout


def test_a_language_is_a_record_and_a_kernel(package, box):
    edit(package / "common/languages.py", r"(?m)^LANGUAGES = .*", PERL_RECORD)
    folder = package / "guest/kernels/perl"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "kernel.py").write_text(PERL_KERNEL)
    (package.parent / "job.pl").write_text('print 6 * 7; open(F, ">made"); exit 3')

    result = json.loads(python(package, "-m", "kernelexec", "run", "job.pl", "--json"))
    assert [result["details"][name] for name in ("language", "stdout", "exit_code")] == ["perl", "42", 3]
    assert [attachment["name"] for attachment in result["attachments"]] == ["made"]


def test_a_setting_is_one_field(package):
    edit(package / "config/settings.py", r"    # The pool\.\n", SETTING)
    assert "--greeting-chars" in python(package, "-m", "kernelexec", "run", "--help")
    assert json.loads(python(package, "-c", ASK_A_SERVER)) == [3, 403]


def test_the_files_that_the_page_names_exist():
    named = re.findall(r"`([\w/]+(?:/|\.py|\.R|\.py\.txt))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in named if not (ROOT / name).exists() and not any((ROOT / "kernelexec").rglob(name))]
    assert (len(named) > 30, missing) == (True, ["guest/kernels/NAME/kernel.py"])
