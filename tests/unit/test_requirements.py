"""The names of extra packages, and the text that `--check` and Shift-Tab read."""

import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelexec.config.packages import first_refused, r_requirements
from kernelexec.guest.kernels.inspection import name_at
from kernelexec.notebooks.r_warnings import bare_warnings


def test_an_r_package_may_be_spelled_as_cran_or_conda_has_it():
    assert r_requirements(["Zoo >= 1.8-12", "r-data.table", "data.table"]) == ("data.table", "zoo>=1.8_12")


@given(st.text("abZ1.-_=<>:/[]* \n", max_size=12))
def test_an_r_requirement_never_names_a_channel_and_is_stable(text):
    with contextlib.suppress(ValueError):
        (requirement,) = r_requirements([text])
        assert not re.search(r"[:/\[\s]", requirement)
        assert r_requirements([requirement]) == (requirement,)


@pytest.mark.parametrize(
    ("packages", "r_packages", "refused"),
    [(["scikit_image[all]>=1"], ["zoo"], None), (["zoo"], [], "zoo"), ([], ["polars"], "r-polars")],
)
def test_a_package_is_allowed_for_its_own_language_only(packages, r_packages, refused):
    assert first_refused(packages, r_packages, ["Scikit-Image", "polars", "r-zoo"]) == refused


@given(st.text("abc ,'\"", min_size=1).map(lambda text: f"x{text}x"), st.sampled_from(["“”", '""']))
def test_a_warning_is_the_same_in_either_kernels_words(message, quotes):
    from_irkernel = f"Warning message in f(1):\n{quotes[0]}{message}{quotes[1]}\n"
    assert (
        bare_warnings(from_irkernel) == bare_warnings(f"Warning message:\nIn f(1) :\n  {message}\n") == f"{message}\n"
    )


@pytest.mark.parametrize(
    ("code", "name"), [("me|an", "mean"), ("x\nmean(sd(y), |", "mean"), ("mean(|)", "mean"), ("|", "")]
)
def test_the_name_at_the_cursor(code, name):
    assert name_at(code.replace("|", ""), code.index("|"), r"\w+") == name
