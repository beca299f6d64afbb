import io
import itertools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ckpt import fs
from ckpt.tensorflow.table import encode_table

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"

_schemes = itertools.count()


def build_table(items):
    return encode_table([key for key, _ in items], [value for _, value in items])


def assert_same(actual, expected, name="the array"):
    """Equal dtypes, shapes and bits, for two arrays or two mappings of them."""
    if isinstance(expected, Mapping):
        assert sorted(actual) == sorted(expected)
        for key in expected:
            assert_same(actual[key], expected[key], repr(key))
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist(), name
    elif actual.tobytes() != expected.tobytes():
        raise AssertionError(f"{name} differs:\n{actual!r}\n{expected!r}")


def assert_same_tree(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_tree(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_tree(ours, theirs)
    else:
        assert_same(actual, expected)


class DictStore(fs.FileSystem):
    """An object store in a dict. Nothing pins a file, and each request goes through `request`."""

    capabilities = fs.Capabilities(conditional_writes=True, thread_safe=True)

    def __init__(self, files):
        #: For each path, the data and when it was put.
        self.files = files
        self.clock = itertools.count(1).__next__

    def request(self, action, run, path, *more):
        return run(path, *more)

    def put(self, path, data):
        self.files[path] = bytes(data), self.clock()

    def stat(self, path):
        return self.request("head", self._stat, path)

    def children(self, path):
        return self.request("list", self._list, path)

    def read_into(self, path, offset, buffer):
        return self.request("get", self._get, path, offset, buffer)

    def create(self, path):
        return self.begin_write(path, fs.WriteOptions())

    def begin_write(self, path, options):
        body = io.BytesIO()
        return SimpleNamespace(
            write=body.write,
            commit=lambda: self.request("put", self._put, path, body, options),
            abort=lambda: None,
        )

    def delete(self, path):
        self.request("delete", self._delete, path)

    def _file(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def _stat(self, path):
        if self._list(path):
            return fs.Stat(is_dir=True)
        data, time = self._file(path)
        return fs.Stat(len(data), version=str(time))

    def _list(self, path):
        below = [key[len(path) + 1 :] for key in list(self.files) if key.startswith(f"{path}/")]
        return sorted({key.partition("/")[0] for key in below})

    def _get(self, path, offset, buffer):
        data = memoryview(self._file(path)[0])[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def _put(self, path, body, options):
        self.check_conditions(path, options)
        self.put(path, body.getvalue())

    def _delete(self, path):
        self._file(path)
        del self.files[path]


class Store(DictStore):
    """A store at `url` that counts what is read, and calls `before`, which may raise."""

    def __init__(self):
        super().__init__({})
        self.requests = self.bytes_read = 0
        self.before = lambda action, path: None
        scheme = f"store{next(_schemes)}"
        self.url = f"{scheme}://bucket"
        fs.register(scheme, lambda url, **options: self)

    def names(self):
        return sorted(path.removeprefix("bucket/") for path in self.files)

    def request(self, action, run, path, *more):
        self.requests += 1
        self.before(action, path)
        result = run(path, *more)
        if action == "get":
            self.bytes_read += result
        if action == "put":
            self.before("put done", path)
        return result
