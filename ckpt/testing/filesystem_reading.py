"""The conformance tests that only read."""

from __future__ import annotations

import hashlib
import os
import random
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from ckpt import errors, fs
from ckpt.errors import FailedPreconditionError, PathNotFoundError
from ckpt.testing.sample import SAMPLE_FILES, Folder, succeeds_in_a_child

NOISE = SAMPLE_FILES["dir/noise"]

#: The error for each way in which a path can be absent.
ABSENT: dict[str, type[errors.Error]] = {
    "missing": PathNotFoundError,
    "missing/file": PathNotFoundError,
    "fil": PathNotFoundError,  # the start of a name is not a folder
    "file/below": FailedPreconditionError,
}
NOT_A_FILE = {**ABSENT, "dir": FailedPreconditionError}
NOT_A_FOLDER = {**ABSENT, "file": FailedPreconditionError}


def brief(data: bytes) -> bytes | str:
    """What to compare: in CI or with -v, pytest takes minutes to show how long bytes differ."""
    if len(data) <= 64:
        return data
    return f"{len(data)} bytes with the SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def check_files(
    found: Mapping[str, bytes], expected: Mapping[str, bytes], fault: str = "the files differ"
) -> None:
    left, right = ({name: brief(files[name]) for name in files} for files in (found, expected))
    assert left == right, fault


def check_refusals(
    folder: Folder, function: Callable[..., Any], table: Mapping[str, type[Exception]], *more: Any
) -> None:
    for name, error in table.items():
        with pytest.raises(error):
            folder.call(function, name, *more)
            pytest.fail(f"{function.__name__} of {name!r} must raise {error.__name__}")


class ReadOnlyConformance:
    """Subclass as `Test...` with a fixture `url`: a folder that holds just `SAMPLE_FILES`."""

    @pytest.fixture
    def storage_options(self) -> Mapping[str, Any] | None:
        return None

    @pytest.fixture
    def _folder(self, url: str, storage_options: Mapping[str, Any] | None) -> Folder:
        return Folder(url, storage_options)

    def test_holds_the_sample(self, _folder: Folder) -> None:
        check_files(_folder.contents(), SAMPLE_FILES)

    @pytest.mark.parametrize("function", [fs.open, fs.random_access, fs.memory_region, fs.size])
    def test_needs_a_file(self, _folder: Folder, function: Callable[..., Any]) -> None:
        check_refusals(_folder, function, NOT_A_FILE)

    @pytest.mark.parametrize("function", [fs.children, fs.walk])
    def test_needs_a_folder(self, _folder: Folder, function: Callable[..., Any]) -> None:
        check_refusals(_folder, function, NOT_A_FOLDER)

    def test_describes_paths(self, _folder: Folder) -> None:
        check_refusals(_folder, fs.stat, ABSENT)
        names = ["", "dir", "dir/sub/", "file", "empty", *ABSENT]
        assert [name for name in names if _folder.call(fs.exists, name)] == names[:5]
        assert [name for name in names if _folder.call(fs.is_dir, name)] == names[:3]
        assert _folder.call(fs.stat, "dir").is_dir
        assert _folder.call(fs.stat, "file") == _folder.call(fs.stat, "file")
        assert {name: _folder.call(fs.size, name) for name in SAMPLE_FILES} == {
            name: len(data) for name, data in SAMPLE_FILES.items()
        }

    def test_lists_and_walks(self, _folder: Folder) -> None:
        assert _folder.call(fs.children, "") == ["dir", "empty", "file"]
        assert _folder.call(fs.children, "dir/") == ["noise", "sub"]
        assert list(_folder.call(fs.walk, "dir")) == [
            (_folder.url("dir"), ["sub"], ["noise"]),
            (_folder.url("dir/sub"), [], ["text.txt"]),
        ]

    def test_matches_patterns(self, _folder: Folder) -> None:
        for pattern, names in {
            "*": ["dir", "empty", "file"],
            "*/n*s*": ["dir/noise"],
            "*/*/*.txt": ["dir/sub/text.txt"],
            "[d-e]*": ["dir", "empty"],
            "[^d-e]ile": ["file"],
            "d*/sub": ["dir/sub"],
            r"fi\le": ["file"],
            "file": ["file"],
            **{none: [] for none in ["*.txt", r"\*", "il*", "missing", "missing/*", "file/*"]},
        }.items():
            assert _folder.call(fs.glob, pattern) == list(map(_folder.url, names)), pattern

    def test_folds_slashes_and_dots(self, _folder: Folder) -> None:
        assert _folder.read("dir//./sub/../../file") == SAMPLE_FILES["file"]

    def test_reads_ranges(self, _folder: Folder) -> None:
        data = SAMPLE_FILES["file"]
        for offset, size in [(0, 10), (2, 3), (0, 0), (3, 0), (9, 1), (8, 12), (10, 4), (15, 4)]:
            with (_folder.location / "file").open() as file:
                assert file.read(offset, size) == data[offset : offset + size], (offset, size)
        with (_folder.location / "empty").open() as file:
            assert file.read(0, 4) == b""
        with pytest.raises(PathNotFoundError), (_folder.location / "missing").open() as file:
            file.read(0, 4)

    def test_reports_a_read_past_the_end(self, _folder: Folder) -> None:
        with _folder.call(fs.random_access, "file") as file:
            assert file.read(2, 3) == b"234"
            with pytest.raises(errors.OutOfRangeError) as caught:
                file.read(8, 5)
            assert vars(caught.value)["data"] == b"89"
        with pytest.raises(FailedPreconditionError):
            file.read(0, 1)

    def test_gives_python_files(self, _folder: Folder) -> None:
        with _folder.call(fs.open, "dir/noise", "rb") as file:
            assert file.read(5) == NOISE[:5]
            assert file.seek(-7, os.SEEK_END) == file.tell() == len(NOISE) - 7
            assert [brief(file.read()), brief(file.read())] == [NOISE[-7:], b""]
        with pytest.raises(FailedPreconditionError):
            file.read(1)
        with _folder.call(fs.open, "dir/sub/text.txt") as file:
            assert list(file) == ["première\n", "ligne\n"]

    def test_gives_memory_regions(self, _folder: Folder) -> None:
        region = _folder.call(fs.memory_region, "dir/noise")
        assert brief(region) == brief(NOISE)
        assert region.readonly
        check_refusals(_folder, fs.memory_region, {"empty": errors.InvalidArgumentError})

    def test_has_options_or_says_so(self, _folder: Folder) -> None:
        listed = _folder.call(fs.options, "")
        for name, option in listed.items():
            assert option.description
            _folder.call(fs.set_options, "", **{name: option.value})
            assert _folder.call(fs.get_option, "", name) == option.value
        check_refusals(_folder, fs.get_option, {"": errors.NotFoundError}, "no_such_option")
        with pytest.raises(errors.NotFoundError if listed else errors.UnimplementedError):
            _folder.call(fs.set_options, "", no_such_option=1)

    def test_reads_after_flushing_caches(self, _folder: Folder) -> None:
        assert _folder.read("file") == SAMPLE_FILES["file"]
        _folder.call(fs.flush_caches, "")
        assert _folder.read("file") == SAMPLE_FILES["file"]

    def test_threads_share_a_file(self, _folder: Folder) -> None:
        offsets = random.Random(1).sample(range(len(NOISE) - 999), 48)
        with _folder.call(fs.random_access, "dir/noise") as file, ThreadPoolExecutor(8) as pool:
            pieces = list(pool.map(lambda offset: file.read(offset, 999), offsets))
        for offset, piece in zip(offsets, pieces, strict=True):
            assert brief(piece) == brief(NOISE[offset : offset + 999]), offset

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
    def test_parent_and_child_both_read_after_a_fork(self, _folder: Folder) -> None:
        def read() -> None:
            assert file.read(70_000, 9) == NOISE[70_000:70_009]
            assert _folder.read("file") == SAMPLE_FILES["file"]

        with _folder.call(fs.random_access, "dir/noise") as file:
            read()
            assert succeeds_in_a_child(read)
            read()
