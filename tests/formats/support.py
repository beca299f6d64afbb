import itertools
import tracemalloc
from contextlib import contextmanager

import pytest

import ckpt
from ckpt.fs.contract import Capabilities, FileSystem, Stat
from tests.support import assert_same

SUFFIXES = [".safetensors", ".npz", ".h5", ".pt"]

_schemes = itertools.count()


class Store(FileSystem):
    """An object store in a dict, which counts what is read and can be made to fail."""

    capabilities = Capabilities(conditional_writes=True, thread_safe=True)

    def __init__(self):
        self.files, self.requests, self.bytes_read = {}, 0, 0
        self.before = lambda action, path: None
        self._clock = itertools.count(1)
        scheme = f"store{next(_schemes)}"
        self.url = f"{scheme}://bucket"
        ckpt.fs.register(scheme, lambda url, **options: self)

    def put(self, path, data):
        self.files[path] = bytes(data), str(next(self._clock))

    def names(self):
        return sorted(path.removeprefix("bucket/") for path in self.files)

    def _request(self, action, path):
        self.requests += 1
        self.before(action, path)

    def _get(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def stat(self, path):
        self._request("stat", path)
        if any(name.startswith(f"{path}/") for name in list(self.files)):
            return Stat(is_dir=True)
        data, version = self._get(path)
        return Stat(len(data), version=version)

    def children(self, path):
        self._request("children", path)
        below = [name[len(path) + 1 :] for name in self.files if name.startswith(f"{path}/")]
        return list({name.partition("/")[0] for name in below})

    def read_into(self, path, offset, buffer):
        self._request("read", path)
        data = memoryview(self._get(path)[0])[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self.bytes_read += len(data)
        return len(data)

    def create(self, path):
        return _Upload(self, path, lambda: None)

    def begin_write(self, path, options):
        return _Upload(self, path, lambda: self.check_conditions(path, options))

    def delete(self, path):
        self._request("delete", path)
        self._get(path)
        del self.files[path]


class _Upload:
    def __init__(self, store, path, check):
        self._store, self._path, self._check, self._data = store, path, check, bytearray()

    def write(self, data):
        self._data += data

    def commit(self):
        self._store._request("put", self._path)
        self._check()
        self._store.put(self._path, self._data)
        self._store.before("put done", self._path)

    def abort(self):
        self._data.clear()


@contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= limit
    finally:
        tracemalloc.stop()


def flips(data, bits=range(8)):
    for at, bit in itertools.product(range(len(data)), bits):
        yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def cuts(data):
    return (data[:size] for size in range(len(data)))


def assert_right_or_refused(file, versions, expected):
    """Each version of the file gives the right tensors or one of ckpt's errors; most, an error."""
    refused = 0
    for data in versions:
        file.write_bytes(data)
        try:
            loaded = ckpt.load(file)
        except ckpt.Error as error:
            assert file.name in str(error)
            refused += 1
        else:
            if expected is not None:
                assert_same(loaded, expected)
    assert refused


def refuses(path, kind, message):
    with pytest.raises(kind, match=message):
        ckpt.load(path)
