"""The formats of pickles pass the kit that plugins use."""

import pickle

import numpy as np
import pytest

from ckpt.testing import ReadOnlyFormatConformance
from fixtures.pickle_values import EXPORTED, LAYER, WIDE
from tests.support import FIXTURES

PICKLED = {"wide": WIDE, "fortran": np.asfortranarray(WIDE), "row": WIDE[0]}


class TestPickle(ReadOnlyFormatConformance):
    """Protocol 2 has the bytes as text. Only with Paddle's suffix does a folder mean a pickle."""

    format = "pickle"

    @pytest.fixture
    def sample(self, tmp_path):
        (path := tmp_path / "m.pdparams").write_bytes(pickle.dumps(PICKLED, 2))
        return path, PICKLED


class TestPickledNpy(ReadOnlyFormatConformance):
    format = "npy"

    @pytest.fixture
    def sample(self, tmp_path):
        np.save(tmp_path / "m.npy", PICKLED)
        return tmp_path / "m.npy", PICKLED


class TestPt2(ReadOnlyFormatConformance):
    format = "pt2"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "pickles/export.pt2", EXPORTED


class TestTorchPackage(ReadOnlyFormatConformance):
    format = "torch"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "pickles/package.pt", LAYER
