"""What makes a zip of many small tensors quick, each held to the plain way."""

import io
import pickle
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt.api.opening import source_at
from ckpt.formats.torch import tensor_calls
from ckpt.formats.torch import unpickle as machine
from ckpt.formats.torch.unpickle import Global, Record, Unsupported, unpickle
from ckpt.fs.zip_directory import ZipDirectory
from ckpt.storage.reading.extent_reader import ExtentSource
from tests.robustness.torch_parsers import TORCH

COUNTS = st.sampled_from([0, 1, 106, 255, 256, 70_000, 2**31, -1])
SIZES = st.lists(COUNTS, max_size=5).map(tuple)
FLIPS = st.lists(st.tuples(st.integers(1, 400), st.integers(0, 7)), max_size=1)


class Tensor:
    """Pickles as PyTorch's does."""

    def __init__(self, key, count, *view):
        self.args = Named(("storage", float, str(key), "cpu", count)), *view

    def __reduce__(self):
        return max, (*self.args, OrderedDict())


class Named(tuple):
    pass


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return tuple(value) if type(value) is Named else None


def as_torch_does(value):
    """The first strings use up the memo's short numbers."""
    Pickler(stream := io.BytesIO(), 2).dump([*map(str, range(10, 300)), value])
    return stream.getvalue()


def spelled(node):
    if type(node) is Record:
        return node.name, *map(spelled, (node.args, node.state, node.entries, node.items))
    if type(node) in (list, tuple):
        return type(node), *map(spelled, node)
    return node.name if type(node) is Global else (type(node), str(node)[:1], repr(node)[:12])


def outcome(data, **options):
    try:
        value, end = unpickle(data, 0, lambda name: ["named", name], **options)
        return spelled(value), end
    except (ValueError, RecursionError):
        return "refused"


def flipped(data, flips):
    data = bytearray(data)
    for from_end, bit in flips:
        data[-from_end % len(data)] ^= 1 << bit
    return bytes(data)


@settings(max_examples=100)
@given(
    st.lists(st.builds(Tensor, COUNTS, COUNTS, COUNTS, SIZES, SIZES, st.booleans()), min_size=2),
    st.sampled_from([0, 1, 2]),
    FLIPS,
)
def test_a_tensors_call_in_one_step_is_what_its_opcodes_give(tensors, shared, flips):
    again = [None, tensors[-1], tensors[-1].args[2]][shared]
    data = flipped(as_torch_does([*tensors, again]), flips)
    assert outcome(data) == outcome(data, memo={})


def test_the_calls_of_both_writers_take_one_step_and_count_as_many(tmp_path, monkeypatch):
    path = ckpt.save(tmp_path / "m.pt", {f"t{n}": np.ones((n + 1, 2)) for n in range(50)})
    theirs = as_torch_does([Tensor(n, 3 * n, 0, (3, n), (n, 1), False) for n in range(50)])
    for data in zipfile.ZipFile(path).read("archive/data.pkl"), theirs:
        forms, form = [], tensor_calls._form
        with monkeypatch.context() as patch:
            patch.setattr(
                tensor_calls, "_form", lambda parts, f=form, s=forms: s.append(0) or f(parts)
            )
            unpickle(data)
            assert len(forms) == 49
            patch.setattr(machine, "MAX_PICKLE_STEPS", 1500)
            with pytest.raises(Unsupported, match="steps"):
                unpickle(data)


def listed_by_zipfile(stream):
    entries = sorted(zipfile.ZipFile(stream).infolist(), key=lambda one: one.header_offset)
    fields = "orig_filename header_offset file_size compress_size CRC flag_bits compress_type"
    return [(*map(one.__getattribute__, fields.split()), one.external_attr) for one in entries]


@settings(max_examples=100)
@given(
    st.dictionaries(st.text("aé/", min_size=1, max_size=4), st.binary(max_size=40), max_size=4),
    st.sampled_from([b"", b"note", b"\0\0"]),
    st.sampled_from([b"", b"before"]),
    st.booleans(),
    FLIPS,
)
def test_a_directory_is_read_as_zipfile_reads_it(members, comment, before, is_zip64, flips):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 8 if is_zip64 else zipfile.ZIP64_LIMIT)
        with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.comment = comment
            for name, data in members.items():
                with archive.open(name, "w", force_zip64=is_zip64) as member:
                    member.write(data)
    stream = io.BytesIO(flipped(before + stream.getvalue(), flips))
    try:
        expected = listed_by_zipfile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return  # newer versions refuse more
    assert [(*one[:2], *one[3:]) for one in ZipDirectory(stream).members] == expected


@pytest.mark.parametrize("path", sorted(TORCH.glob("*.pt")), ids=lambda path: path.name)
def test_the_columns_of_a_pytorch_file_are_those_of_its_extents(path):
    source = source_at(path)
    while source.inputs:
        source = source.inputs[0]
    keys = list(source.infos())
    quick, plain = source.columns(keys), ExtentSource.columns(source, keys)
    width = 4 if plain.algorithm else 3
    assert quick.rows[:, :width].tolist() == plain.rows[:, :width].tolist()
    assert quick.algorithm is plain.algorithm or (plain.rows[:, 2] < 0).all()
    source.close()
