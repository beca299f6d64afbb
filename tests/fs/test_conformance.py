from functools import partial

import numpy as np
import pytest

import ckpt
from ckpt.testing import SAMPLE_FILES, Conformance, ReadOnlyConformance, WatchedFileSystem
from ckpt.testing.sample import Folder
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

    @pytest.fixture(autouse=True)
    def _short_listings(self, long_mode):
        """A thousand files take a server too long for every run."""
        if not long_mode:
            self._listing_length = 3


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


class FirstPage(Store):
    def children(self, path):
        return super().children(path)[:1000]


def test_a_listing_that_is_cut_short_is_found():
    with pytest.raises(AssertionError, match="cut short"):
        Conformance().test_lists_a_folder_of_more_than_one_page(Folder(FirstPage().url, None))


def test_a_plugin_reports_damage_as_such():
    store = Store()
    ckpt.save(f"{store.url}/m", {"w": np.ones(3)})

    def rot(action, path):
        if action == "get" and ".data-" in path:
            raise ckpt.DataLossError("the block fails its checksum")

    store.before = rot
    with pytest.raises(ckpt.DataLossError, match=r"m\.data-.*the block fails its checksum"):
        ckpt.load(f"{store.url}/m")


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
    def test_is_found_by_either_hook_and_told_briefly(self, _folder, monkeypatch):
        monkeypatch.setenv("CI", "true")  # where pytest spells out every difference
        with pytest.raises(AssertionError, match="200000 bytes with the SHA-256") as caught:
            Conformance().test_holds_the_sample(_folder)
        assert len(str(caught.value)) < 5000
