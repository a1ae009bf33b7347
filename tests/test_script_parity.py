"""Text that works under python, Rscript or bash gives the same output, files and exit code as a cell."""

import re

import pytest
from support import CASES, ROOT, run_in_image

from kernelexec.common.names import cell_file_name

PROGRAMS = {"python": ("python", ".py"), "r": ("Rscript", ".R"), "bash": ("bash", ".sh")}


def scripts():
    for language in PROGRAMS:
        parts = re.split(r"(?m)^#### (.+)\n", (ROOT / f"tests/scripts/{language}.txt").read_text())
        for name, code in zip(parts[1::2], parts[2::2], strict=True):
            yield pytest.param(language, code, {}, id=f"{language}: {name}")
    for case in CASES:
        if case.get("script"):
            yield pytest.param(
                case.get("language", "python"),
                case["code"],
                case.get("files", {}),
                id=f"case: {case['name']}",
            )


def is_value(output):
    return "data" in output and "image/png" not in output["data"]


def printed(result):
    """Stdout, with R's values, which a script prints and a cell displays."""
    shown = [output for output in result.outputs if output.get("name") == "stdout" or is_value(output)]
    if result.language != "r":
        return result.stdout
    return "".join(o["text"] if "text" in o else o["data"]["text/plain"] + "\n" for o in shown)


@pytest.mark.parametrize(("language", "code", "files"), list(scripts()))
def test_a_cell_does_what_the_script_does(box, tmp_path, language, code, files):
    program, suffix = PROGRAMS[language]
    script = cell_file_name(code, 1, suffix)
    given = {name: text.encode() for name, text in {**files, script: code}.items()}
    for name, data in given.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    plain = run_in_image([program, f"/work/{script}"], tmp_path)
    box.warm(code, language=language)
    result = box.run(code, language=language, files=files)

    assert (printed(result), result.exit_code) == (plain.stdout, plain.returncode), result.output
    left = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    # What a script draws on R's default device goes to a PDF.
    written = {name: data for name, data in left.items() if given.get(name) != data and name != "Rplots.pdf"}
    assert {a.name: a.data for a in result.attachments if not a.name.startswith(("figure-", "tmp/"))} == written
    if plain.returncode == 0 and not plain.stderr:
        assert result.stderr == ""
