"""Each kind of value in tests/state is made in one session, and checked in its descendants and in itself."""

import re

import pytest
from support import ROOT

GENERATIONS = 10


def kinds_of(language):
    """The cell that makes each kind, and the cell that fails unless it is right."""
    pieces = re.split(r"^### (.*)\n", (ROOT / f"tests/state/{language}.txt").read_text(), flags=re.MULTILINE)[1:]
    return {name: cells.split("---\n") for name, cells in zip(pieces[::2], pieces[1::2], strict=True)}


KINDS = {language: kinds_of(language) for language in ("python", "r", "bash")}


def failures_in(session, language):
    results = {name: session.run(check) for name, (_, check) in KINDS[language].items()}
    return {name: result.output or result.status for name, result in results.items() if result.status != "ok"}


@pytest.mark.long
def test_every_kind_is_right_after_ten_generations_and_saving_has_changed_none(box, language, tmp_path):
    assert len(KINDS[language]) >= {"python": 60, "r": 30, "bash": 5}[language]
    with box.session(language=language) as original:
        for make, _ in KINDS[language].values():
            original.run(make).raise_for_status()
        descendant = box.resume(original.save(tmp_path / "snapshot"), language=language)
        for _ in range(GENERATIONS):
            with descendant as parent:
                (descendant,) = parent.fork()
        with descendant:
            assert (descendant.lost, failures_in(descendant, language)) == ([], {})
        assert failures_in(original, language) == {}
