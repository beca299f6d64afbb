"""The conformance tests that write. Every refusal is also checked to have changed nothing."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from ckpt import fs
from ckpt.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    PathNotFoundError,
    UnimplementedError,
)
from ckpt.testing.filesystem_reading import (
    ABSENT,
    NOISE,
    NOT_A_FILE,
    NOT_A_FOLDER,
    ReadOnlyConformance,
    brief,
    check_files,
    check_refusals,
)
from ckpt.testing.sample import SAMPLE_FILES, Folder, succeeds_in_a_child

_DIGITS = SAMPLE_FILES["file"]


def _bad_targets(folder: Folder) -> dict[str, type[Exception]]:
    table: dict[str, type[Exception]]
    table = dict.fromkeys(["dir", "file/below", "file/far/below"], FailedPreconditionError)
    return (
        {**table, "missing/file": PathNotFoundError} if folder.capabilities.directories else table
    )


def _sample(*gone: str, **changed: bytes) -> dict[str, bytes]:
    return {name: data for name, data in SAMPLE_FILES.items() if name not in gone} | changed


class _CrossCheckedFolder(Folder):
    """A folder that is also read without the plugin, whose reads could hide its bad writes."""

    def __init__(
        self,
        url: str,
        storage_options: Mapping[str, Any] | None,
        read_directly: Callable[[], Mapping[str, bytes]] | None,
    ) -> None:
        super().__init__(url, storage_options)
        self._read_directly = read_directly

    def contents(self, name: str = "") -> dict[str, bytes]:
        shown = super().contents(name)
        if self._read_directly is not None and not name:
            files = {path: data for path, data in shown.items() if not path.endswith("/")}
            check_files(self._read_directly(), files, "the plugin shows what is not stored")
        return shown


class Conformance(ReadOnlyConformance):
    """Subclass as `Test...` with a fixture `url`: a new, empty folder for each test."""

    _listing_length = 1100  # most services list 1,000 names to a page

    @pytest.fixture
    def put_directly(self) -> Callable[[str, bytes], object] | None:
        """Override with a function that stores a file in the folder without the plugin."""
        return None

    @pytest.fixture
    def read_directly(self) -> Callable[[], Mapping[str, bytes]] | None:
        """Override with a function that gives every file in the folder without the plugin."""
        return None

    @pytest.fixture
    def _folder(
        self,
        url: str,
        storage_options: Mapping[str, Any] | None,
        put_directly: Callable[[str, bytes], object] | None,
        read_directly: Callable[[], Mapping[str, bytes]] | None,
    ) -> Folder:
        folder = _CrossCheckedFolder(url, storage_options, read_directly)
        for name, data in SAMPLE_FILES.items():
            (put_directly or folder.put)(name, data)
        return folder

    def test_refuses_bad_targets(self, _folder: Folder) -> None:
        for mode in ["wb", "ab", "xb"]:
            check_refusals(_folder, fs.open, _bad_targets(_folder), mode)
        check_refusals(_folder, fs.open, dict.fromkeys(["file", "empty"], AlreadyExistsError), "x")
        check_files(_folder.contents(), SAMPLE_FILES)

    def test_a_file_appears_when_closed(self, _folder: Folder) -> None:
        for name, mode in [("new", "wb"), ("file", "wb"), ("only", "xb")]:
            before = (_folder.location / name).find()
            with _folder.call(fs.open, name, mode) as file:
                assert [file.tell(), file.write(b"ab"), file.tell()] == [0, 2, 2]
                file.flush()
                file.sync()
                assert (_folder.location / name).find() == before
                file.write(memoryview(b"c"))
            file.close()
            for late in [file.flush, file.sync, file.tell, lambda: file.write(b"late")]:
                with pytest.raises(FailedPreconditionError):
                    late()
        _folder.call(fs.open, "dir/noise", "w").close()
        changed = dict.fromkeys(["new", "file", "only"], b"abc") | {"dir/noise": b""}
        check_files(_folder.contents(), _sample(**changed))

    def test_appends(self, _folder: Folder) -> None:
        for name, old in [("file", _DIGITS), ("new", b""), ("empty", b"")]:
            with _folder.call(fs.open, name, "ab") as file:
                assert file.tell() == len(old)
                file.write(b"a")
                file.sync()
                assert _folder.read(name) == old + b"a"
                file.write(b"b")
        check_files(_folder.contents(), _sample(file=_DIGITS + b"ab", new=b"ab", empty=b"ab"))

    def test_an_unfinished_write_leaves_nothing(self, _folder: Folder) -> None:
        for name in ["file", "new"]:
            with pytest.raises(KeyboardInterrupt), _folder.call(fs.open, name, "w") as file:
                file.write("interrupted")
                file.flush()
                raise KeyboardInterrupt
            for abort in [True, False]:
                file = _folder.call(fs.open, name, "wb")
                file.write(NOISE * 2)
                if abort:
                    file.abort()
                    file.close()
                del file
        check_files(_folder.contents(), SAMPLE_FILES)

    def test_writes_a_large_file_from_a_reused_buffer(self, _folder: Folder) -> None:
        data = random.Random(2).randbytes(1_000_003) * 18
        buffer = bytearray()
        with _folder.call(fs.open, "large", "wb") as file:
            for offset in range(0, len(data), 3_000_000):
                buffer[:] = data[offset : offset + 3_000_000]
                file.write(memoryview(buffer))
        found = _folder.read("large")
        _folder.call(fs.delete, "large")
        assert brief(found) == brief(data)

    def test_names_are_literal(self, _folder: Folder) -> None:
        names = ["c[1]", "a b#c", "50%25+é"] + ["c?", "c*", "x::y"] * (os.name != "nt")
        for name in ["c1", *names]:
            _folder.put(name, name.encode())
        check_files(_folder.contents(), _sample(**{name: name.encode() for name in ["c1", *names]}))
        _folder.call(fs.rename, "c[1]", _folder.url("c[12]"))
        assert _folder.call(fs.glob, r"c?") == sorted(
            _folder.url(name) for name in ["c1", *names] if len(name) == 2
        )
        for name in ["c[12]", *names[1:]]:
            _folder.call(fs.delete, name)
        check_files(_folder.contents(), _sample(c1=b"c1"))

    def test_lists_a_folder_of_more_than_one_page(self, _folder: Folder) -> None:
        """Retention, sweeps and `delete_tree` would silently miss what a listing leaves out."""
        names = [f"{number:05}" for number in range(self._listing_length)]
        many = _folder.location / "many"
        _folder.put("many/z/last", b"")
        quickly = fs.WriteOptions(durable=False)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: (many / name).write_bytes(b"", quickly), names))
        for listing in (many.children(), many.scan()):
            assert len(listing) == len(names) + 1, "the listing is cut short; ask for every page"
            assert not set(listing) ^ {*names, "z"}, "the listing has wrong names"

    def test_makes_folders(self, _folder: Folder) -> None:
        taken = dict.fromkeys(["file", "dir"], AlreadyExistsError)
        check_refusals(_folder, fs.make_dir, {**_bad_targets(_folder), **taken})
        files = dict.fromkeys(["file", "file/below"], FailedPreconditionError)
        check_refusals(_folder, fs.make_dirs, files)
        _folder.call(fs.make_dir, "one")
        for name in ["dir", "a/b/c", "a/b/c"]:
            _folder.call(fs.make_dirs, name)
        if _folder.capabilities.directories:
            check_files(_folder.contents(), _sample(**{"one/": b"", "a/b/c/": b""}))
            _folder.call(fs.delete_dir, "one")
        else:
            with _folder.call(fs.open, "implied/by/file", "wb"):
                pass
            assert _folder.call(fs.is_dir, "implied/by")
        assert not _folder.call(fs.exists, "one")

    def test_deletes(self, _folder: Folder) -> None:
        check_refusals(_folder, fs.delete, NOT_A_FILE)
        check_refusals(_folder, fs.delete_dir, {**NOT_A_FOLDER, "dir": FailedPreconditionError})
        _folder.call(fs.delete, "file")
        check_files(_folder.contents(), _sample("file"))

    def test_deletes_trees(self, _folder: Folder) -> None:
        for name, error in ABSENT.items():
            with pytest.raises(error) as caught:
                _folder.call(fs.delete_tree, name)
            assert vars(caught.value)["left"] == (0, 1)
        _folder.put("dir2/kept", b"k")
        _folder.put("di[r]/gone", b"g")
        _folder.call(fs.delete_tree, "di[r]")
        assert brief(_folder.read("dir/noise")) == brief(NOISE)
        _folder.call(fs.delete_tree, "dir")
        _folder.call(fs.delete_tree, "file")
        check_files(_folder.contents(), {"empty": b"", "dir2/kept": b"k"})

    @pytest.mark.parametrize("function", [fs.copy, fs.rename])
    def test_refuses_bad_transfers(self, _folder: Folder, function: Callable[..., None]) -> None:
        check_refusals(_folder, function, NOT_A_FILE, _folder.url("empty"))
        itself = dict.fromkeys(["file", "./file"], FailedPreconditionError)
        for target, error in {**_bad_targets(_folder), **itself}.items():
            check_refusals(_folder, function, {"file": error}, _folder.url(target))
        with pytest.raises(AlreadyExistsError):
            _folder.call(function, "file", _folder.url("empty"), overwrite=False)
        check_files(_folder.contents(), SAMPLE_FILES)

    def test_copies(self, _folder: Folder) -> None:
        for source, target in [("file", "new"), ("empty", "none"), ("dir/noise", "file")]:
            _folder.call(fs.copy, source, _folder.url(target))
        check_files(_folder.contents(), _sample(new=_DIGITS, none=b"", file=NOISE))

    def test_renames(self, _folder: Folder) -> None:
        for source, target in [("file", "new"), ("dir/noise", "empty")]:
            _folder.call(fs.rename, source, _folder.url(target))
        check_files(_folder.contents(), _sample("file", "dir/noise", new=_DIGITS, empty=NOISE))

    def test_times_are_now_or_unknown(self, _folder: Folder) -> None:
        modified = _folder.call(fs.stat, "file").mtime_ns
        assert modified == 0 or abs(modified / 1e9 - time.time()) < 3600

    def test_writes_on_conditions(self, _folder: Folder) -> None:
        file = _folder.location / "file"
        version = file.stat().version
        with pytest.raises(AlreadyExistsError):
            file.write_bytes(b"", fs.WriteOptions(exclusive=True))
        if version or _folder.capabilities.conditional_writes:
            file.write_bytes(b"first", fs.WriteOptions(if_version=version))
            with pytest.raises(AbortedError):
                file.write_bytes(b"second", fs.WriteOptions(if_version=version))
        assert _folder.read("file") == (b"first" if version else _DIGITS)

    def test_conditions_hold_until_the_commit(self, _folder: Folder) -> None:
        """A backend that does not declare `conditional_writes` may let the later writer win."""
        version = (_folder.location / "file").stat().version or None
        for name, options, error in [
            ("new", fs.WriteOptions(exclusive=True), AlreadyExistsError),
            ("file", fs.WriteOptions(if_version=version), AbortedError),
        ]:
            slow = (_folder.location / name).create(options)
            slow.write(b"slow")
            _folder.put(name, b"quick")
            try:
                slow.commit()
            except error:
                assert _folder.read(name) == b"quick"
            else:
                assert not _folder.capabilities.conditional_writes
                assert _folder.read(name) == b"slow"

    def test_links_and_locks_work_or_are_declined(self, _folder: Folder) -> None:
        file, link = _folder.location / "file", _folder.location / "link"
        try:
            file.link(link)
        except UnimplementedError:
            assert not link.exists()
        else:
            with pytest.raises(AlreadyExistsError):
                file.link(_folder.location / "empty")
            _folder.put("file", b"replaced")
            assert link.read_bytes() == _DIGITS
        try:
            held = file.lock()
        except UnimplementedError:
            return
        with held, pytest.raises(AbortedError):
            file.lock(wait=False)
        with file.lock(wait=False):
            pass

    def test_a_pinned_reader_outlives_its_file(self, _folder: Folder) -> None:
        with (_folder.location / "file").open() as file:
            assert file.read(0, 2) == b"01"
            _folder.put("file", b"a longer replacement")
            if file.pinned:
                assert file.read(2, 20) == _DIGITS[2:]
        assert _folder.read("file") == b"a longer replacement"

    def test_threads_write_side_by_side(self, _folder: Folder) -> None:
        files = {f"thread-{number}": NOISE[number:20_000] for number in range(8)}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_folder.put, files, files.values()))
        check_files(_folder.contents(), _sample(**files))

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
    def test_a_child_leaves_its_parents_write_alone(self, _folder: Folder) -> None:
        def in_the_child() -> None:
            file.abort()
            _folder.put("child", b"c")
            assert _folder.read("child") == b"c"

        with _folder.call(fs.open, "parent", "wb") as file:
            file.write(NOISE * 2)
            assert succeeds_in_a_child(in_the_child)
            file.write(b"end")
        assert brief(_folder.read("parent")) == brief(NOISE * 2 + b"end")
