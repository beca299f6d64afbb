import pytest

from ckpt.testing import SAMPLE_FILES, Conformance, ReadOnlyConformance, WatchedFileSystem
from tests.fs.backends import READ_ONLY, WRITABLE, each, empty_folder, published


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


class TestReadOnly(OnFolder, ReadOnlyConformance):
    @pytest.fixture(params=each(READ_ONLY))
    def folder(self, request, tmp_path):
        for name, data in SAMPLE_FILES.items():
            (tmp_path / "sample" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "sample" / name).write_bytes(data)
        return published(request.param, tmp_path / "sample", request)


class TestWatched(Conformance):
    @pytest.fixture
    def url(self, request):
        with WatchedFileSystem(empty_folder("memory", request).url) as watched:
            yield watched.url
