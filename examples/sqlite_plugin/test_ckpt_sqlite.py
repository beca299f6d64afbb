import pytest

from ckpt.testing import Conformance


class TestSQLite(Conformance):
    @pytest.fixture
    def url(self):
        return "sqlite://folder"

    @pytest.fixture
    def storage_options(self, tmp_path):
        return {"database": str(tmp_path / "test.db")}
