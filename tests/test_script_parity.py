"""Text that works under python, Rscript or bash gives the same output, files and exit code as a cell."""

import re

import pytest
from support import CASES, ROOT, run_in_image

PROGRAMS = {"python": ("python", ".py"), "r": ("Rscript", ".R"), "bash": ("bash", ".sh")}


def scripts():
    for language in PROGRAMS:
        parts = re.split(r"(?m)^#### (.+)\n", (ROOT / f"tests/scripts/{language}.txt").read_text())
        for name, code in zip(parts[1::2], parts[2::2], strict=True):
            yield pytest.param(language, code, id=f"{language}: {name}")
    for case in CASES:
        if case.get("script"):
            yield pytest.param(case.get("language", "python"), case["code"], id=f"case: {case['name']}")


def printed(result):
    """Stdout, with R's values, which a script prints and a cell displays."""
    shown = [output for output in result.outputs if output.get("name") == "stdout" or "data" in output]
    if result.language != "r":
        return result.stdout
    return "".join(o["text"] if "text" in o else o["data"]["text/plain"] + "\n" for o in shown)


@pytest.mark.parametrize(("language", "code"), scripts())
def test_a_cell_does_what_the_script_does(box, tmp_path, language, code):
    program, suffix = PROGRAMS[language]
    script, work = tmp_path / "script", tmp_path / "work"
    script.write_text(code)
    work.mkdir()
    plain = run_in_image(
        [program, f"/run/cells/cell_1{suffix}"], work, {f"/run/cells/cell_1{suffix}": script}
    )
    box.warm(code, language=language)
    result = box.run(code, language=language)

    assert (printed(result), result.exit_code) == (plain.stdout, plain.returncode), result.output
    written = {str(path.relative_to(work)): path.read_bytes() for path in work.rglob("*") if path.is_file()}
    assert {
        a.name: a.data for a in result.attachments if not a.name.startswith(("figure-", "tmp/"))
    } == written
    if plain.returncode == 0 and not plain.stderr:
        assert result.stderr == ""
