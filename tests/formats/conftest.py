import pytest

from tests.formats.support import SUFFIXES


@pytest.fixture(
    params=[pytest.param(s, marks=[pytest.mark.heavy] * (s == ".pt")) for s in SUFFIXES]
)
def suffix(request):
    """Each format that is written as one file."""
    if request.param == ".pt":
        request.getfixturevalue("torch")
    return request.param
