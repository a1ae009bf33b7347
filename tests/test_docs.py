"""The manual's code runs, and its lists match the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import PNG, ROOT

from kernelexec.config import Settings, load_settings
from kernelexec.images.spec import load_spec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *kinds):
    return re.findall(rf"(?ms)^```({'|'.join(kinds)})\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, server, tmp_path):
    env = os.environ | {
        "KERNELEXEC_TOKEN": server.token,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    for kind, command in (("python", [sys.executable, "-c"]), ("sh", ["bash", "-ec"])):
        # The commands that install, test and benchmark are run by .ci/run, or by hand.
        code = "\n".join(text for _, text in blocks(page, kind) if not re.search(r"pip install|benchmarks/", text))
        code = code.replace("http://127.0.0.1:8000", server.url)
        done = subprocess.run([*command, code], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_first_example_prints_and_plots(box, tmp_path):
    done = subprocess.run([sys.executable, ROOT / "examples/hello.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "The sum of the squares is 285" in done.stdout
    assert (tmp_path / "kernelexec-output/figure-1.png").read_bytes().startswith(PNG)


def test_the_toml_samples_load(tmp_path):
    for name in ("settings", "images"):
        (tmp_path / name).write_text(blocks(ROOT / f"docs/{name}.md", "toml")[0][1])
    assert load_settings(tmp_path / "settings").timeout == 120
    assert "r-forecast" in load_spec(str(tmp_path / "images")).conda


def test_every_setting_is_listed():
    text = (ROOT / "docs/settings.md").read_text().partition("## Fixed limits")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", text)) == set(Settings.model_fields)


def test_the_tests_behind_the_security_claims_exist():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
