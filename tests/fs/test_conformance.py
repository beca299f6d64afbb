from functools import partial

import pytest

from ckpt.testing import SAMPLE_FILES, Conformance, ReadOnlyConformance, WatchedFileSystem
from tests.fs.backends import READ_ONLY, WRITABLE, each, empty_folder, published
from tests.support import Store


def put_on_disk(top, name, data):
    (top / name).parent.mkdir(parents=True, exist_ok=True)
    (top / name).write_bytes(data)


def read_from_disk(top):
    files = [path for path in top.rglob("*") if path.is_file()]
    return {file.relative_to(top).as_posix(): file.read_bytes() for file in files}


class OnFolder:
    @pytest.fixture
    def url(self, folder):
        return folder.url

    @pytest.fixture
    def storage_options(self, folder):
        return folder.options


class TestWritable(OnFolder, Conformance):
    @pytest.fixture(params=each(WRITABLE))
    def folder(self, request):
        return empty_folder(request.param, request)

    @pytest.fixture
    def put_directly(self, folder):
        return folder.local and partial(put_on_disk, folder.local)

    @pytest.fixture
    def read_directly(self, folder):
        return folder.local and partial(read_from_disk, folder.local)


class TestReadOnly(OnFolder, ReadOnlyConformance):
    @pytest.fixture(params=each(READ_ONLY))
    def folder(self, request, tmp_path):
        for name, data in SAMPLE_FILES.items():
            put_on_disk(tmp_path / "sample", name, data)
        return published(request.param, tmp_path / "sample", request)


class TestWatched(Conformance):
    @pytest.fixture
    def url(self, request):
        with WatchedFileSystem(empty_folder("memory", request).url) as watched:
            yield watched.url


class Backwards(Store):
    """Stores each file back to front, and hides that when it reads."""

    def put(self, path, data):
        super().put(path, data[::-1])

    def _file(self, path):
        data, time = super()._file(path)
        return data[::-1], time


class TestAMistakeThatReadsAndWritesShare:
    _folder, storage_options = Conformance._folder, Conformance.storage_options

    @pytest.fixture
    def store(self):
        return Backwards()

    @pytest.fixture
    def url(self, store):
        return store.url

    @pytest.fixture
    def put_directly(self, store, hook):
        if hook == "put":
            return lambda name, data: Store.put(store, f"bucket/{name}", data)
        return None

    @pytest.fixture
    def read_directly(self, store, hook):
        if hook == "read":
            return lambda: {name: store.files[f"bucket/{name}"][0] for name in store.names()}
        return None

    @pytest.mark.parametrize("hook", [None])
    def test_goes_unseen_through_the_plugin(self, _folder):
        Conformance().test_holds_the_sample(_folder)

    @pytest.mark.parametrize("hook", ["put", "read"])
    def test_is_found_by_either_hook(self, _folder):
        with pytest.raises(AssertionError):
            Conformance().test_holds_the_sample(_folder)
