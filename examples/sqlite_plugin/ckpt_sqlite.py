"""`sqlite://`: files as the rows of one table. Each must fit SQLite's limit of 1 GB for a value."""

import io
import sqlite3
import time

from ckpt.fs import FileSystem, Stat


class SQLiteFileSystem(FileSystem):
    def __init__(self, url, database="checkpoints.db"):
        self.db = sqlite3.connect(database, isolation_level=None, check_same_thread=False)
        self.db.execute("CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, ns INT, data)")

    def stat(self, path):
        for size, ns in self.db.execute(
            "SELECT length(data), ns FROM files WHERE path = ?", [path]
        ):
            return Stat(size=size, mtime_ns=ns, version=str(ns))
        if path and not self.children(path):
            raise FileNotFoundError(path)
        return Stat(is_dir=True)

    def children(self, path):
        start = path and path + "/"
        rows = self.db.execute("SELECT path FROM files WHERE instr(path, ?) = 1", [start])
        return list({name[len(start) :].split("/")[0] for (name,) in rows})

    def read_into(self, path, offset, buffer):
        query = "SELECT ifnull(substr(data, ?, ?), x'') FROM files WHERE path = ?"
        for (data,) in self.db.execute(query, [offset + 1, len(buffer), path]):
            buffer[: len(data)] = data
            return len(data)
        raise FileNotFoundError(path)

    def create(self, path):
        return Draft(self.db, path)

    def delete(self, path):
        if not self.db.execute("DELETE FROM files WHERE path = ?", [path]).rowcount:
            raise FileNotFoundError(path)


class Draft(io.BytesIO):
    def __init__(self, db, path):
        self.db, self.path = db, path

    def commit(self):
        row = [self.path, time.time_ns(), self.getvalue()]
        self.db.execute("REPLACE INTO files VALUES (?, ?, ?)", row)

    def abort(self):
        self.close()
