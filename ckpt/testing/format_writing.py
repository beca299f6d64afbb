"""The conformance tests for a format that is also written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import ckpt
from ckpt.core.dtypes import BY_NAME, Array, DType, Variant, object_array
from ckpt.core.source import CHUNK_BYTES
from ckpt.formats.finding.locate import files_of
from ckpt.fs.resolving.resolve import StorageOptions, resolve
from ckpt.testing.format_reading import ReadOnlyFormatConformance, Sample, assert_same

_SHAPES = {"scalar": (), "empty": (0, 3), "row": (7,), "cube": (3, 4, 5)}
_KEYS = ["a/b", "a", "with space", "\u6a21\u578b", "a.b:0", "../up", "/", '"', "x" * 300]


def _values(dtype: DType, shape: tuple[int, ...], seed: int = 0) -> Array:
    numbers = np.random.default_rng(seed).integers(0, 2 if dtype.itemsize == 1 else 100, shape)
    if dtype.is_numeric:
        return np.asarray(numbers).astype(dtype.dtype)
    items = [b"x" * int(number) for number in np.ravel(numbers)]
    return object_array(list(map(Variant, items)) if dtype.kind == "variant" else items, shape)


@dataclass(frozen=True)
class _Place:
    """Where the tests save."""

    folder: str
    url: str
    format: str
    options: StorageOptions

    def save(self, tensors: object, **more: Any) -> None:
        ckpt.save(self.url, tensors, format=self.format, storage_options=self.options, **more)

    def open(self) -> ckpt.Checkpoint:
        return ckpt.open(self.url, storage_options=self.options)

    def load(self) -> dict[str, Array]:
        return ckpt.load(self.url, storage_options=self.options)

    def holds_only(self, tensors: Mapping[str, Array]) -> None:
        assert_same(self.load(), tensors)
        own = [file.name for file in files_of(resolve(self.url, self.options))]
        walked = ckpt.fs.walk(self.folder, storage_options=self.options)
        assert sorted(name for _, _, names in walked for name in names) == sorted(own)


class FormatConformance(ReadOnlyFormatConformance):
    """Subclass as `Test...`, with the name of the `format` and a `file_name`, or a folder's.

    `dtypes` names those that it must hold; any other it may refuse, but not change. Without a
    fixture `sample`, the tests of reading use a file that the format wrote itself.

    Set `keeps_metadata = False` for a format that has no place for metadata.
    """

    file_name = ""
    dtypes: Sequence[str] = ("float32",)
    #: Whether it has a place for metadata, and so for the nesting.
    keeps_metadata = True

    @pytest.fixture
    def sample(self, tmp_path: Path) -> Sample:
        tensors = self._tensors()
        return ckpt.save(tmp_path / "sample" / self.file_name, tensors, format=self.format), tensors

    @pytest.fixture
    def _place(self, url: str, storage_options: StorageOptions) -> _Place:
        return _Place(url, f"{url}/{self.file_name}", self.format, storage_options)

    def _tensors(self, seed: int = 0) -> dict[str, Array]:
        return {
            f"{name}/{kind}": _values(BY_NAME[name], shape, seed)
            for name in self.dtypes
            for kind, shape in _SHAPES.items()
        }

    def _array(self, *shape: int, seed: int = 0) -> Array:
        return _values(BY_NAME[self.dtypes[0]], shape, seed)

    def test_holds_its_dtypes(self, _place: _Place) -> None:
        _place.save(self._tensors())
        _place.holds_only(self._tensors())

    def test_refuses_other_dtypes_or_keeps_them(self, _place: _Place) -> None:
        held = {"w": self._array(2)}
        _place.save(held)
        for dtype in BY_NAME.values():
            tensors = {"w": _values(dtype, (2, 3))}
            with suppress(ckpt.InvalidArgumentError):
                _place.save(tensors, durable=False)
                held = tensors
            _place.holds_only(held)

    def test_refuses_odd_keys_or_keeps_them(self, _place: _Place) -> None:
        held = {"w": self._array(2)}
        _place.save(held)
        for key in _KEYS:
            tensors = held | {key: self._array(2, seed=len(held))}
            with suppress(ckpt.InvalidArgumentError):
                _place.save(tensors, durable=False)
                held = tensors
            _place.holds_only(held)
        assert "a/b" in held

    def test_holds_nothing(self, _place: _Place) -> None:
        _place.save({})
        _place.holds_only({})

    def test_takes_any_layout_and_size(self, _place: _Place) -> None:
        cube, itemsize = self._array(3, 4, 5), BY_NAME[self.dtypes[0]].itemsize
        large = np.resize(self._array(1009), (CHUNK_BYTES // itemsize // 1000 + 7, 1000))
        tensors = {"turned": cube.T, "large": large, "stepped": cube[::2, :, ::-1]}
        _place.save(tensors, durable=False)
        _place.holds_only(tensors)

    def test_keeps_metadata_and_nesting(self, _place: _Place) -> None:
        first, second, notes = self._array(2), self._array(3), {"author": "\u00e9\n"}
        _place.save({"layers": [first, {"w": second}], "none": None}, metadata=notes)
        assert_same(_place.load(), {"layers/0": first, "layers/1/w": second})
        if self.keeps_metadata:
            with _place.open() as checkpoint:
                assert checkpoint.metadata == notes
            tree = ckpt.load_tree(_place.url, storage_options=_place.options)
            assert (tree["none"], tree["layers"][1]["w"].shape) == (None, (3,))

    def test_replaces_only_when_told(self, _place: _Place) -> None:
        _place.save(self._tensors(), overwrite=False)
        with pytest.raises(ckpt.AlreadyExistsError):
            _place.save(self._tensors(1), overwrite=False)
        _place.holds_only(self._tensors())
        for seed in (1, 2):
            _place.save(self._tensors(seed))
            _place.holds_only(self._tensors(seed))

    def test_converts_in_place(self, _place: _Place) -> None:
        tensors = {"a": self._array(5), "b": self._array(6)}
        _place.save(tensors)
        options: dict[str, Any] = {"format": self.format, "storage_options": _place.options}
        ckpt.convert(_place.url, _place.url, exclude="a", overwrite=True, **options)
        _place.holds_only({"b": tensors["b"]})

    def test_a_failed_save_changes_nothing(self, _place: _Place) -> None:
        def interrupt(done: int, total: int) -> None:
            if done:
                raise KeyboardInterrupt

        _place.save(self._tensors())
        with pytest.raises(KeyboardInterrupt):
            _place.save(self._tensors(1), progress=interrupt)
        _place.holds_only(self._tensors())

    def test_a_reader_never_sees_a_later_save(self, _place: _Place) -> None:
        _place.save(old := self._tensors())
        with _place.open() as checkpoint:
            for seed in (1, 2):  # the second may take the first one's names again
                _place.save(self._tensors(seed))
            for key, array in old.items():
                with suppress(ckpt.AbortedError):
                    assert_same({key: checkpoint[key]}, {key: array})
