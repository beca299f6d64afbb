import pickle

import numpy as np
import pytest

import ckpt
from ckpt import errors


@pytest.mark.parametrize("name", errors.__all__)
def test_attributes_are_declared_and_survive_pickling(name):
    error = getattr(errors, name)("the message")
    assert (error.overwritten, error.left) == ((), None)
    error.overwritten, error.left = ("w",), (1, 2)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), "the message")
    assert (copy.overwritten, copy.left) == (("w",), (1, 2))


def test_the_report_of_a_restore_survives_pickling(tmp_path):
    assert ckpt.InvalidArgumentError().report is None
    with pytest.raises(ckpt.InvalidArgumentError) as caught:
        ckpt.restore(ckpt.save(tmp_path / "m", {"a": np.ones(1)}), {"b": np.ones(1)})
    assert pickle.loads(pickle.dumps(caught.value)).report.missing == ("b",)
