"""No backend's word is taken for a rename."""

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckpt
from ckpt import errors, fs
from tests.support import Store


class QuietClient(MemoryFileSystem):
    def mv(self, source, target, **options):
        if not self.exists(target):
            super().mv(source, target)


class QuietPlugin(Store):
    capabilities = fs.Capabilities(atomic_rename=True)

    def rename(self, source, target):
        if target not in self.files:
            super().rename(source, target)


@pytest.mark.parametrize("kind", ["fsspec", "plugin"])
def test_a_rename_that_is_silently_declined_fails(kind, tmp_path):
    if kind == "fsspec":
        url, options = f"any://{tmp_path.name}", {"fs": QuietClient()}
    else:
        url, options = QuietPlugin().url, {}
    for value, name in enumerate(["old.npz", "new.npz"]):
        ckpt.save(f"{url}/{name}", {"w": np.full(2, value)}, storage_options=options)
    with pytest.raises(errors.FailedPreconditionError, match="rename that did not happen"):
        fs.rename(f"{url}/new.npz", f"{url}/old.npz", storage_options=options)
    with pytest.raises(errors.FailedPreconditionError, match="rename that did not happen"):
        for value in range(2):
            ckpt.save(f"{url}/m", {"w": np.full(2, value)}, storage_options=options)
    assert ckpt.load(f"{url}/old.npz", storage_options=options)["w"][0] == 0
