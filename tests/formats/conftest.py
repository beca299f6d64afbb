import pytest

from tests.formats.support import SUFFIXES


@pytest.fixture(params=SUFFIXES)
def suffix(request):
    """Each format that is written as one file."""
    return request.param
