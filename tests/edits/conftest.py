import pytest

from ckpt.core.computing import engine
from ckpt.edits import transpose
from ckpt.edits.surgery import derived, rows


@pytest.fixture(scope="module")
def tiny_blocks():
    """Sends small tensors down the paths that are meant for huge ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_CHUNK_BYTES", 64)
        patch.setattr(engine, "BLOCK_ELEMENTS", 5)
        patch.setattr(transpose, "_CHUNK_BYTES", 64)
        patch.setattr(derived, "CHUNK_BYTES", 64)
        patch.setattr(rows, "_WINDOW_BYTES", 32)
        yield
