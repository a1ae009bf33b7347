import pytest
from support import CASES


@pytest.mark.semantics
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_known_hard_cell_gives_its_right_result(box, case):
    options = {"language": case.get("language"), "timeout": case.get("timeout")}
    if "cells" in case:
        with box.session(files=case.get("files")) as session:
            *_, result = [session.run(cell, **options) for cell in case["cells"]]
    else:
        result = box.run(case["code"], files=case.get("files"), **options)

    assert result.status == case.get("status", "ok"), result.output
    assert (result.exit_code == 0) == (result.status == "ok")
    assert result.exit_code == case.get("exit_code", result.exit_code)
    assert result.stdout == case.get("stdout", result.stdout)
    assert len(result.images) == case.get("images", len(result.images))
    assert set(case.get("attachments", ())) <= {attachment.name for attachment in result.attachments}
    for name in ("stdout", "stderr", "output"):
        for fragment in case.get(f"{name}_has", ()):
            assert fragment in getattr(result, name)
    for fragment in case.get("output_lacks", ()):
        assert fragment not in result.output
    texts = {attachment.name: attachment.data for attachment in result.attachments}
    for name, text in case.get("attachment_text", {}).items():
        assert texts[name] == text.encode()
