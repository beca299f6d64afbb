"""The conformance tests for a format that only read it."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import ckpt
from ckpt.core.dtypes import Array
from ckpt.formats import registry
from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Match
from ckpt.formats.finding.locate import files_of
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import StorageOptions, resolve
from ckpt.storage.versioned_files import VersionedFile

#: The path of a checkpoint on the local disk, and the arrays that it holds.
Sample = tuple[Any, Mapping[str, Array]]

_INDICES: list[Any] = [
    np.s_[...],
    np.s_[1:],
    np.s_[::2],
    np.s_[::-1],
    np.s_[..., :1],
    np.s_[-1, ...],
    np.s_[:0],
]
_TARGETS = ["bundle", "safetensors", "npz", "hdf5"]


def assert_same(found: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    assert sorted(found) == sorted(expected)
    for key, wanted in expected.items():
        assert (found[key].dtype, found[key].shape) == (wanted.dtype, wanted.shape), key
        if wanted.dtype == object:
            assert found[key].tolist() == wanted.tolist(), key
        elif found[key].tobytes() != wanted.tobytes():
            pytest.fail(f"{key!r} is {found[key]!r}, not {wanted!r}")


@dataclass(frozen=True)
class _Copy:
    """The sample in the folder under test, where it may be damaged."""

    url: str
    options: StorageOptions
    files: list[Location]
    tensors: Mapping[str, Array]

    def open(self, **more: Any) -> ckpt.Checkpoint:
        return ckpt.open(self.url, storage_options=self.options, **more)

    def load(self, **more: Any) -> dict[str, Array]:
        return ckpt.load(self.url, storage_options=self.options, **more)

    def is_right_or_refused(self) -> bool:
        """Whether it still loads. Other values, or an error that is not ckpt's, fail the test."""
        try:
            found = self.load()
        except ckpt.Error:
            return False
        assert_same(found, self.tensors)
        return True


class ReadOnlyFormatConformance:
    """Subclass as `Test...`, with the name of the `format` and a fixture `sample`.

    `sample` gives the path of a small checkpoint that the format's own tool wrote, and a dict of
    the arrays in it. The fixtures `url` and `storage_options` move the tests to other storage.
    """

    format = ""
    #: Whether its checkpoints are known only by their folders, and open by none of their files.
    by_folder = False

    @pytest.fixture
    def url(self, tmp_path: Path) -> str:
        return str(tmp_path / "folder")

    @pytest.fixture
    def storage_options(self) -> StorageOptions:
        return None

    @pytest.fixture
    def _copy(self, sample: Sample, url: str, storage_options: StorageOptions) -> _Copy:
        path, tensors = sample
        assert any(np.size(array) > 1 for array in tensors.values()), "the sample is too simple"
        files = files_of(resolve(path))
        home, folder = files[-1].parent.path, resolve(url, storage_options)
        copies = [folder / file.path.removeprefix(f"{home}/") for file in files]
        for file, copy in zip(files, copies, strict=True):
            copy.parent.make_dirs()
            file.copy(copy)
        arrays = {key: np.asarray(array) for key, array in tensors.items()}
        named = url if self.by_folder else f"{url}/{files[-1].name}"
        return _Copy(named, storage_options, copies, arrays)

    @pytest.fixture
    def _opened(self, _copy: _Copy) -> Iterator[ckpt.Checkpoint]:
        with _copy.open() as checkpoint:
            yield checkpoint

    def test_is_told_from_its_content(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        assert _opened.format == self.format
        assert_same(_copy.load(), _copy.tensors)

    def test_opens_by_its_name(self, _copy: _Copy) -> None:
        assert_same(_copy.load(format=self.format), _copy.tensors)

    def test_its_folder_opens(self, _copy: _Copy, url: str) -> None:
        assert_same(ckpt.load(url, storage_options=_copy.options), _copy.tensors)

    def test_claims_no_other_files(self, tmp_path: Path) -> None:
        contents = [b"", b"{}", b'{"a": [1, 2]}', b"some notes\n", bytes(range(256)) * 9]
        for number, content in enumerate(contents):
            (path := tmp_path / f"other-{number}").write_bytes(content)
            with closing(VersionedFile(resolve(path))) as file:
                assert registry.named(self.format).detect(Probe(file)) is Match.NO, content[:20]

    def test_describes_each_tensor(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        assert sorted(_opened) == sorted(_copy.tensors)
        for key, array in _copy.tensors.items():
            info = _opened.info(key)
            assert (info.dtype.dtype, info.shape) == (array.dtype, array.shape), key
            assert not info.dtype.is_numeric or info.nbytes == array.nbytes, key

    def test_reads_regions(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        for key, array in _copy.tensors.items():
            for index in _INDICES if array.ndim and array.size else [...]:
                assert_same({key: _opened.read(key, index)}, {key: array[index]})

    def test_fills_a_view(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        for key, array in _copy.tensors.items():
            out = np.empty((*array.shape, 2), array.dtype)[..., 0]
            _opened.read(key, out=out)
            assert_same({key: out}, {key: array})

    def test_streams_chunks(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        for key, array in _copy.tensors.items():
            chunks = _opened.chunks(key, max(array.nbytes // 3, 1))
            values = np.concatenate([chunk.reshape(-1) for _, chunk in chunks])
            assert_same({key: values.reshape(array.shape)}, {key: array})

    def test_other_ways_to_load(self, _copy: _Copy) -> None:
        assert_same(_copy.load(mmap=True), _copy.tensors)
        assert_same(_copy.load(verify=False), _copy.tensors)
        last = max(_copy.tensors)
        assert_same(_copy.load(include=last.__eq__), {last: _copy.tensors[last]})

    def test_threads_share_it(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        keys = list(_copy.tensors) * 3
        with ThreadPoolExecutor(4) as pool:
            for key, array in zip(keys, pool.map(_opened.__getitem__, keys), strict=True):
                assert_same({key: array}, {key: _copy.tensors[key]})

    def test_pickles(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        with pickle.loads(pickle.dumps(_opened)) as clone:
            assert_same(dict(clone), _copy.tensors)

    def test_verifies(self, _copy: _Copy) -> None:
        report = ckpt.verify(_copy.url, storage_options=_copy.options)
        with _copy.open(parts=True) as whole:
            assert (report.faults, report.tensors) == ((), len(whole))

    @pytest.mark.parametrize("target", _TARGETS)
    def test_converts(
        self, _copy: _Copy, _opened: ckpt.Checkpoint, target: str, tmp_path: Path
    ) -> None:
        path = ckpt.convert(_opened, tmp_path / "out", format=target, skip_unsupported=True)
        found = ckpt.load(path)
        everywhere = {key for key, array in _copy.tensors.items() if array.dtype.kind in "biu"}
        everywhere |= {key for key, array in _copy.tensors.items() if array.dtype == np.float32}
        assert found.keys() >= everywhere
        assert_same(found, {key: _copy.tensors[key] for key in found})

    def test_a_cut_file_gives_no_wrong_values(self, _copy: _Copy) -> None:
        for file in _copy.files:
            data = file.read_bytes()
            for size in {0, 1, len(data) // 3, len(data) // 2, max(len(data) - 1, 0)}:
                file.write_bytes(data[:size])
                loads = _copy.is_right_or_refused()
                assert loads or not _verifies(_copy), f"verify misses {file.name} cut to {size}"
            file.write_bytes(data)
        assert _copy.is_right_or_refused()

    def test_a_missing_file_gives_no_wrong_values(self, _copy: _Copy) -> None:
        for file in _copy.files:
            data = file.read_bytes()
            file.delete()
            _copy.is_right_or_refused()
            file.write_bytes(data)
        assert _copy.is_right_or_refused()

    def test_replaced_files_are_not_mixed_in(self, _copy: _Copy, _opened: ckpt.Checkpoint) -> None:
        for file in _copy.files:
            file.write_bytes(b"\1" * (file.stat().size + 1))
        for key, array in _copy.tensors.items():
            with suppress(ckpt.AbortedError):
                assert_same({key: _opened[key]}, {key: array})


def _verifies(copy: _Copy) -> bool:
    try:
        return ckpt.verify(copy.url, storage_options=copy.options).ok
    except ckpt.Error:
        return False
