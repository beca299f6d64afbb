"""Valid checksums around absurd contents: values or a `ckpt.Error`, and nothing else."""

import json
import math
import re
import warnings
import zipfile
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ckpt
from ckpt.core.crc32c import crc32c, mask
from ckpt.tensorflow.slice_keys import slice_key
from tests.formats.support import allocating_at_most, flips
from tests.robustness import forging as f
from tests.robustness import parsers
from tests.robustness.jax_parsers import JAX_VALUES
from tests.robustness.model_parsers import MODEL_VALUES
from tests.robustness.parsers import FOUR, PARSERS, exercise
from tests.robustness.torch_parsers import TORCH_VALUES
from tests.robustness.trainer_parsers import TRAINER_VALUES
from tests.support import assert_same, assert_same_tree

# Each example reads its file in a dozen ways.
fewer = settings(max_examples=max(10, settings.default.max_examples // 10))
some = settings(max_examples=max(25, settings.default.max_examples // 5))

CRC = mask(crc32c(FOUR))
EDGES = [-(2**63), -2, -1, 2**31 - 1, 2**31, 2**32, 2**40, 2**60, 2**62, 2**63 - 1]
numbers = st.integers(0, 4) | st.sampled_from(EDGES)
shapes = st.lists(numbers, max_size=4) | st.sampled_from([[1] * 32, [1] * 33, [0, 2**31, 2**31]])
dtypes = st.sampled_from([f.UINT8, f.FLOAT32, f.STRING, f.VARIANT]) | st.integers(-1, 35)
slicings = st.lists(st.lists(st.tuples(numbers, numbers), max_size=3).map(tuple), max_size=3)
texts = st.sampled_from(["", "x", "s", "n", "w", "\0", "\ud800", "\udcff", "../x", "U8", "F32"])
atoms = st.none() | st.booleans() | numbers | st.floats() | texts | st.just(10**400)
json_values = atoms | st.lists(atoms, max_size=3) | st.dictionaries(texts, atoms, max_size=2)


@st.composite
def altered(draw, sound):
    data = bytearray(sound)
    absurd = st.binary(max_size=3) | numbers.map(f.varint) | numbers.map(lambda n: b"%d" % n)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        new = draw(absurd)
        data[at : at + draw(st.sampled_from([len(new), 0, 1]))] = new
    return bytes(data)


INFINITY, BYTES = np.float32(np.inf), np.frombuffer(FOUR, np.uint8)
BUNDLE = {"s": INFINITY, "w": np.stack([BYTES, BYTES])}
V1 = {
    "f": np.full((2, 1), INFINITY),
    "i": np.full((2, 1), 129, np.uint8),
    "s": np.full((2, 1), b"text", object),
}
SQUARE, ROW = BYTES.reshape(2, 2), BYTES.view("<u2").reshape(1, 2)
#: What each parser's sound input holds.
SOUND_VALUES = {
    **JAX_VALUES,
    **TORCH_VALUES,
    **TRAINER_VALUES,
    **MODEL_VALUES,
    **dict.fromkeys(["block", "snappy", "block_list", "header", "entry"], BUNDLE),
    **dict.fromkeys(["sliced_entry", "slice_key", "state"], BUNDLE),
    "strings": {"x": np.array([b"ab", b"", b"c" * 130], object)},
    "variants": {"x": np.array([ckpt.Variant(b"ab"), ckpt.Variant(b"")], object)},
    "object_graph": {
        **dict.fromkeys(parsers.VARIABLES, INFINITY),
        parsers.GRAPH.decode(): np.array(PARSERS["object_graph"].sound, object),
    },
    "nesting": BUNDLE | {"n": np.int64(1 << 40)},
    **dict.fromkeys(["v1_listing", "v1_values"], V1),
    "safetensors": {"x": SQUARE},
    "shard_list": {"x": SQUARE},
    "notes": {"/x": SQUARE},
    "npy": {"x": ROW},
    "npy_file": {"arr_0": ROW, "arr_1": ROW},
    "zip": {"x": ROW, "y": ROW},
}


@pytest.mark.parametrize("name", PARSERS)
def test_the_sound_input_reads(tmp_path, name):
    sound, place = PARSERS[name]
    path = place(tmp_path, sound)
    assert_same(exercise(path), SOUND_VALUES[name])
    if name == "nesting":
        tree = {"a": [math.inf, None], 1: 1 << 40, "w": BUNDLE["w"]}
        assert_same_tree(ckpt.load_tree(path), tree)
    elif name not in JAX_VALUES | TORCH_VALUES | TRAINER_VALUES:  # their own tests check nesting
        assert_same(ckpt.load_tree(path), SOUND_VALUES[name])


def named(names):
    """These samples take longest, and most of their parsers' code is shared with others."""
    slow = {"torch_module", "torch_zip", "torch_legacy", "dcp_chunks"}
    slow |= {"sharded_tensor", "dcp_safetensors", "megatron"}
    return [pytest.param(name, marks=[pytest.mark.long] * (name in slow)) for name in sorted(names)]


def outcome_of(path):
    """How far a read gets. Checks are told apart by their messages, less names and numbers."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ckpt.load_tree(path)
            copy = ckpt.convert(path, "memory://outcome/m", rename="new/{}".format, overwrite=True)
    except ckpt.Error as error:
        return re.sub(r"\d+|'[^']*'", "", str(error))
    graph = ckpt.load(copy).get(parsers.GRAPH.decode())
    return "graph followed" if graph is not None and b"new/" in graph.item() else "read"


def test_any_other_slice_key_leaves_the_slice_missing(tmp_path):
    """Such a key is looked up and not parsed, so it meets only one check."""
    sound, place = PARSERS["slice_key"]
    for data in flips(sound, bits=[0, 7]):
        with pytest.raises(ckpt.DataLossError, match="'w'"):
            ckpt.load(place(tmp_path, data))


@pytest.mark.parametrize("name", named(PARSERS.keys() - {"slice_key"}))
@pytest.mark.heavy
def test_flipped_bits_get_past_the_first_check(tmp_path, tally, name):
    """Otherwise the tests of altered input would only ever try the check that refuses noise."""
    sound, place = PARSERS[name]
    first_check = outcome_of(place(tmp_path, b"\xff" * len(sound)))
    assert outcome_of(place(tmp_path, sound)) != first_check
    random, deeper = Random(0), 0
    for _ in range(40):
        data = bytearray(sound)
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        path = place(tmp_path, bytes(data))
        exercise(path)
        deeper += outcome_of(path) != first_check
    tally["parsers: flipped bits that got past the first check"] += deeper
    assert deeper >= 8


@pytest.mark.parametrize("name", named(PARSERS))
@fewer
@given(st.data())
def test_altered_input(tmp_path, tally, name, data):
    sound, place = PARSERS[name]
    exercise(place(tmp_path, data.draw(altered(sound))))
    tally["parsers: altered inputs under valid checksums"] += 1


@pytest.fixture
def reads():
    """`exercise`, for a test that fails unless some of its files give tensors and some do not."""
    outcomes = set()

    def reads(path):
        loaded = exercise(path)
        outcomes.add(bool(loaded))
        return loaded

    yield reads
    assert outcomes == {True, False}


@some
@given(dtypes, shapes, st.none() | numbers, numbers, st.sampled_from([0, 0, 1, -1]))
@example(f.UINT8, [2, 2], None, 0, 0)
def test_entries(tmp_path, reads, dtype, shape, size, offset, shard):
    size = math.prod(shape) if size is None else size
    entry = f.entry(dtype, shape, size, offset, CRC, shard)
    if (loaded := reads(f.bundle(tmp_path, {b"x": entry}, FOUR))) is not None:
        assert loaded["x"].shape == tuple(shape)
        assert not loaded["x"].size or (offset, size, shard) == (0, 4, 0)


@some
@given(dtypes, shapes, slicings)
@example(f.UINT8, [2, 4], [((0, 1), (0, 4)), ((1, 1), (0, 4))])
def test_slices(tmp_path, reads, dtype, shape, slices):
    items = {b"x": f.entry(dtype, shape, slices=slices)}
    for extents in slices:
        sizes = [size for _, size in extents]
        items[slice_key(b"x", extents)] = f.entry(dtype, sizes, math.prod(sizes), crc=CRC)
    reads(f.bundle(tmp_path, items, FOUR))


@some
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, unique=True))
@example([(0, 1), (1, 3)])
def test_slices_read_just_when_they_cover_each_element_once(tmp_path, reads, spans):
    items = {b"x": f.entry(f.UINT8, [4], slices=[[span] for span in spans])}
    values = {}
    for at, size in spans:
        key, part = slice_key(b"x", [(at, size)]), FOUR[at : at + size]
        items[key] = f.entry(f.UINT8, [size], size, at, mask(crc32c(part)))
        values[key] = f.field(7, b"".join(map(f.varint, part)))
    covered = sorted(at + n for at, size in spans for n in range(size))
    tiles = covered == [0, 1, 2, 3] and all(at + size <= 4 for at, size in spans)
    listing = f.v1_tensor(b"x", f.UINT8, [4], [[span] for span in spans])
    for path in f.bundle(tmp_path, items, FOUR), f.v1(tmp_path, listing, values):
        loaded = reads(path)
        assert (loaded and loaded["x"].tobytes()) == (FOUR if tiles else None)


@some
@given(st.lists(numbers, max_size=4), st.binary(max_size=6), st.integers(-1, 1))
@example([2, 0, 1], b"abc", 0)
def test_strings_with_any_lengths(tmp_path, reads, lengths, text, extra):
    fed = b"".join((n % 2**64).to_bytes(4 if 0 <= n < 2**32 else 8, "little") for n in lengths)
    rest = f.u32(mask(crc32c(fed))) + text
    data = b"".join(map(f.varint, lengths)) + rest
    entry = f.entry(f.STRING, [len(lengths) + extra], len(data), crc=mask(crc32c(fed + rest)))
    loaded = reads(f.bundle(tmp_path, {b"x": entry}, data))
    if not len(lengths) + extra:  # no elements, so nothing is read
        return
    assert bool(loaded) == (not extra and sum(n % 2**64 for n in lengths) == len(text))
    assert not loaded or (b"".join(loaded["x"]), [*map(len, loaded["x"])]) == (text, lengths)


@some
@given(st.lists(st.tuples(st.none() | numbers, st.binary(max_size=4)), max_size=3), numbers)
@example([(None, b"ab"), (None, b"")], 2)
def test_variants_with_any_lengths(tmp_path, reads, elements, count):
    data = fed = b""
    for claimed, item in elements:
        size = len(item) if claimed is None else claimed % 2**64
        fed += size.to_bytes(8, "little") + item
        fed += f.u32(mask(crc32c(fed)))
        data += f.varint(size) + item + fed[-4:]
    entry = f.entry(f.VARIANT, [count], len(data), crc=mask(crc32c(fed)))
    if (loaded := reads(f.bundle(tmp_path, {b"x": entry}, data))) and count:
        assert [each.data for each in loaded["x"]] == [item for _, item in elements]


@some
@given(dtypes, shapes, slicings, st.integers(5, 13), st.binary(max_size=12), st.booleans())
@example(f.FLOAT32, [1], [], 5, FOUR, True)
def test_v1(tmp_path, reads, dtype, shape, slices, number, values, compressed):
    slices = slices or [[(0, -1)] * len(shape)]
    stored = {slice_key(b"x", extents): f.field(number, values) for extents in slices}
    reads(f.v1(tmp_path, f.v1_tensor(b"x", dtype, shape, slices), stored, compressed=compressed))


ids, names = st.integers(-1, 4), st.sampled_from([b"", b"a", b"w", b"o", b"/", b"\xff"])
keys = st.sampled_from([*map(str.encode, parsers.VARIABLES), b"", b"a/w/.ATTRIBUTES/"])
graph_fields = st.one_of(
    st.builds(lambda node, name: f.field(1, f.field(1, node) + f.field(2, name)), ids, names),
    st.builds(lambda key: f.field(2, f.field(1, b"VARIABLE_VALUE") + f.field(3, key)), keys),
    st.builds(lambda a, b: f.field(3, f.field(1, a) + f.field(3, b)), ids, ids),
)


@some
@given(st.lists(st.lists(graph_fields, max_size=4).map(b"".join), min_size=4, max_size=5))
def test_object_graphs(tmp_path, nodes):
    path = parsers.as_graph(tmp_path, b"".join(f.field(1, node) for node in nodes))
    assert len(exercise(path)) == 3  # the tensors never depend on the graph
    with suppress(ckpt.Error), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ckpt.restore(path, {"a": {"w": np.zeros((), np.float32)}})


kinds = st.sampled_from(["array", "none", "bool", "int", "float", "complex", "bytes", "str", "?"])
nestings = st.recursive(
    st.tuples(kinds, texts) | json_values,
    lambda inner: (
        st.tuples(st.sampled_from(["list", "tuple"]), st.lists(inner))
        | st.tuples(st.just("dict"), st.lists(st.tuples(json_values, inner)))
    ),
    max_leaves=6,
)


@some
@given(nestings)
def test_nestings(tmp_path, nesting):
    assert len(exercise(parsers.as_nesting(tmp_path, json.dumps(nesting).encode()))) == 3


@pytest.mark.parametrize(("kind", "key"), [("int", "s"), ("bytes", "n"), ("str", "n")])
def test_a_nesting_that_names_the_wrong_type_changes_no_value(tmp_path, kind, key):
    path = parsers.as_nesting(tmp_path, json.dumps(["list", [[kind, key]]]).encode())
    tree, stored = ckpt.load_tree(path, include=key), ckpt.load(path)[key].item()
    assert (tree, type(tree[0])) == ([stored], type(stored))


tensor_fields = {
    "dtype": st.sampled_from(["U8", "F32", "F4"]) | json_values,
    "shape": shapes | json_values,
    "data_offsets": st.just([0, 4]) | st.lists(numbers, min_size=2, max_size=2) | json_values,
}
note_names = st.sampled_from(["metadata", "structure", "keys", "dtypes", "object_graph"])
notes = st.dictionaries(note_names, json_values | st.dictionaries(texts, texts), max_size=2)


@some
@given(st.dictionaries(texts, st.fixed_dictionaries(tensor_fields), max_size=2), json_values)
@example({"x": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}, {})
def test_safetensors_headers(tmp_path, reads, tensors, metadata):
    reads(f.safetensors(tmp_path, tensors, FOUR))
    exercise(f.safetensors(tmp_path, {"__metadata__": metadata}))


@some
@given(notes)
@example({"keys": {"x": "s"}})
def test_notes(tmp_path, reads, fields):
    text = json.dumps({"ckpt": 1, **fields}).encode()
    reads(PARSERS["notes"].place(tmp_path, text))
    members = {"x.npy": PARSERS["npy"].sound}
    reads(f.written(tmp_path / "m.npz", f.zipped(members, comment=text)))


def test_metadata_that_utf8_cannot_spell(tmp_path):
    path = f.safetensors(tmp_path, {"__metadata__": {"a": "\ud800"}})
    with pytest.raises(ckpt.InvalidArgumentError, match="not valid Unicode"):
        ckpt.save(tmp_path / "bundle", ckpt.open(path))


file_names = st.sampled_from(["m-00001-of-00001.safetensors", "m.safetensors.index.json", "."])


@some
@given(st.dictionaries(texts, file_names | texts | st.just("n" * 300)) | json_values)
@example({"x": "m-00001-of-00001.safetensors"})
def test_shard_lists(tmp_path, reads, files):
    reads(parsers.as_shard_list(tmp_path, json.dumps({"weight_map": files}).encode()))


plain_types = st.sampled_from(
    ["u1", ">u2", "<f4", "S0", "S4", "U0", "U1", "V0", "O", "S2000000000"]
)
descrs = plain_types | st.lists(
    st.tuples(st.sampled_from(["string", "length", "bfloat16", ""]), plain_types | st.just("<u8"))
)


@some
@given(descrs | json_values, shapes.map(tuple) | json_values, st.booleans(), st.integers(0, 4))
@example(">u2", (1, 2), True, 4)
def test_arrays(tmp_path, reads, descr, shape, fortran, size):
    described = {"descr": descr, "fortran_order": fortran, "shape": shape}
    reads(parsers.as_array(tmp_path, f.npy(described, FOUR[:size])))


def test_a_member_that_expands_past_its_stated_size_is_not_followed(tmp_path):
    array = PARSERS["npy"].sound
    data = bytearray(f.zipped({"x.npy": array + bytes(1 << 24)}, zipfile.ZIP_DEFLATED))
    at = data.rindex(b"PK\x01\x02")
    data[at + 24 : at + 28] = f.u32(len(array))
    with pytest.raises(ckpt.DataLossError, match="checksum"):
        ckpt.load(f.written(tmp_path / "m.npz", data))


def test_a_part_of_strings_that_cannot_be_there_is_not_allocated(tmp_path):
    checkpoint = ckpt.open(f.bundle(tmp_path, {b"x": f.entry(f.STRING, [2**24], 2**25)}, FOUR))
    with allocating_at_most(1 << 22), pytest.raises(ckpt.DataLossError, match="cut short"):
        checkpoint.read("x")


@pytest.mark.parametrize("sliced", [False, True])
def test_a_pass_over_bytes_that_are_not_there_is_not_planned(tmp_path, sliced):
    shape, first = [2**20, 2**20], [(0, 1), (0, 1)]
    items = {b"x": f.entry(f.UINT8, shape, 2**40, slices=[first] * sliced)}
    items[slice_key(b"x", first)] = f.entry(f.UINT8, [1, 1], 1)
    checkpoint = ckpt.open(f.bundle(tmp_path, items, FOUR))
    for read in lambda: checkpoint.read("x", (5, 5)), lambda: next(checkpoint.chunks("x", 8)):
        with allocating_at_most(1 << 22), pytest.raises(ckpt.DataLossError, match="'x'"):
            read()


def test_a_little_sharing_and_a_single_restart_point_are_read(tmp_path):
    """TensorFlow writes neither, but reads both."""
    entry = f.entry(f.UINT8, [4], 4, crc=CRC)
    items = [(b"", f.header()), *((b"%03d" % number, entry) for number in range(300))]
    index = f.table_of([(b"x", f.block(items, len(items)) + f.PLAIN)])
    expected = {key.decode(): np.frombuffer(FOUR, np.uint8) for key, _ in items[1:]}
    assert_same(ckpt.load(f.bundle(tmp_path, index, FOUR)), expected)
