import pytest

from ckpt.edits import blocks, transpose


@pytest.fixture(scope="module")
def tiny_blocks():
    """Sends small tensors down the paths that are meant for huge ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_BYTES", 64)
        patch.setattr(blocks, "CACHE_ELEMENTS", 5)
        patch.setattr(transpose, "_BLOCK_BYTES", 64)
        yield
