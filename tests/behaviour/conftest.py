import pytest


@pytest.fixture
def box(any_box):
    return any_box
