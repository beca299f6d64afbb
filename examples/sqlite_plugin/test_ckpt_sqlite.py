import sqlite3
import time
from contextlib import closing

import pytest

from ckpt.testing import Conformance


class TestSQLite(Conformance):
    @pytest.fixture
    def url(self):
        return "sqlite://folder"

    @pytest.fixture
    def storage_options(self, tmp_path):
        return {"database": str(tmp_path / "test.db")}

    @pytest.fixture
    def db(self, storage_options):
        with closing(sqlite3.connect(storage_options["database"], isolation_level=None)) as db:
            db.execute("CREATE TABLE files (path TEXT PRIMARY KEY, ns INT, data)")
            yield db

    @pytest.fixture
    def put_directly(self, db):
        query = "INSERT INTO files VALUES ('folder/' || ?, ?, ?)"
        return lambda name, data: db.execute(query, [name, time.time_ns(), data])

    @pytest.fixture
    def read_directly(self, db):
        query = "SELECT path, data FROM files"
        return lambda: {path.removeprefix("folder/"): data for path, data in db.execute(query)}
