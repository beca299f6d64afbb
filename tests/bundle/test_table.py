import cramjam
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import BY_NAME, STRING
from ckpt.core.source import TensorInfo
from ckpt.formats.bundle.entries import Entry, Piece, decode_entry, encode_entry
from ckpt.formats.bundle.entry_columns import decode_columns, encode_columns
from ckpt.formats.bundle.strings import encode_objects
from ckpt.formats.bundle.sums import Sums
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow import table
from ckpt.tensorflow.dtype_codes import BY_CODE
from ckpt.tensorflow.slice_keys import WHOLE_AXIS, slice_key
from ckpt.tensorflow.table import Table
from ckpt.tensorflow.table_block import encode_blocks, shared_prefix
from ckpt.tensorflow.table_bulk import split_one_by_one, split_side_by_side
from ckpt.tensorflow.varint import encode_varint
from tests.strategies import shapes
from tests.support import build_table

odd_bytes = st.lists(st.sampled_from([b"\0", b"\xff", b"a", b"b", b"k" * 130])).map(b"".join)


@given(st.dictionaries(odd_bytes, odd_bytes), odd_bytes, st.sampled_from([16, 200, 1 << 18]))
def test_a_table_is_a_sorted_map(tmp_path, monkeypatch, items, probe, block_bytes):
    monkeypatch.setattr(table, "_BLOCK_BYTES", block_bytes)
    (tmp_path / "t").write_bytes(build_table(sorted(items.items())))
    with resolve(tmp_path / "t").open() as file:
        read = Table(file)
        assert list(read.items()) == sorted(items.items())
        for key in [*items, probe]:
            assert read.get(key) == items.get(key)


def blocks_one_by_one(items, interval, full_size):
    block, restarts, before, count = b"", [], b"", 0
    for number, (key, value) in enumerate(items, 1):
        if count % interval == 0:
            restarts, before = [*restarts, len(block)], b""
        shared = shared_prefix(before, key)
        block += b"".join(map(encode_varint, (shared, len(key) - shared, len(value))))
        block, before, count = block + key[shared:] + value, key, count + 1
        ended = block + np.array([*restarts, len(restarts)], "<u4").tobytes()
        is_last = number == len(items) or sum(map(len, items[number])) >= 2 * full_size
        if is_last or len(ended) >= full_size:
            yield ended, number
            block, restarts, count = b"", [], 0


@given(st.dictionaries(odd_bytes, odd_bytes), st.sampled_from([1, 3]), st.integers(1, 2000))
def test_blocks_in_bulk_agree_with_one_by_one(items, interval, full_size):
    keys = sorted(items)
    in_bulk = encode_blocks(keys, [items[key] for key in keys], interval, full_size)
    assert list(in_bulk) == list(blocks_one_by_one(sorted(items.items()), interval, full_size))


def one_block(keys, values):
    ((block, _),) = encode_blocks(keys, values, 16, 1 << 30)
    return block


def spans_of(values):
    return split_one_by_one(one_block([b"%04d" % n for n in range(len(values))], values))


def contents(spans):
    return spans.keys, [spans.data[a:b] for a, b in zip(spans.starts, spans.ends, strict=True)]


@given(st.integers(0, 2**32), st.integers(250, 400), st.integers(0, 2))
def test_splitting_side_by_side_agrees_with_one_by_one(seed, count, changes):
    random = np.random.default_rng(seed)
    letters = [b"a", b"b", b"/", "é".encode(), b"\xff", b"\xc3"]
    keys = {b"%d" % n + b"".join(random.choice(letters, n % 30)) for n in range(count)}
    block = bytearray(one_block(sorted(keys), [random.bytes(n % 20) for n in range(count)]))
    for _ in range(changes):
        block[random.integers(len(block))] = random.choice([0, 1, 7, 127, 128, 255])
    fast = split_side_by_side(bytes(block))
    assert fast or changes
    if fast:
        assert contents(fast) == contents(split_one_by_one(bytes(block)))


def test_snappy_blocks(tmp_path):
    def stored(contents, kind):
        return contents + kind + mask(crc32c(contents + kind)).to_bytes(4, "little")

    packed = bytes(cramjam.snappy.compress_raw(one_block([b"key"], [b"v" * 99])))
    data = stored(packed, b"\1")
    index = one_block([b"l"], [bytes([0, len(packed)])])
    footer = bytes([0, 0, len(data), len(index)]).ljust(40, b"\0") + table.MAGIC
    (tmp_path / "t").write_bytes(data + stored(index, b"\0") + footer)
    with resolve(tmp_path / "t").open() as file:
        assert list(Table(file).items()) == [(b"key", b"v" * 99)]


def test_one_key_decodes_only_its_block(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_BYTES", 256)
    ckpt.save(tmp_path / "m", {f"{number:04}": np.array(number) for number in range(2000)})
    decoded, block = [], Table.block
    monkeypatch.setattr(Table, "block", lambda self, n: decoded.append(n) or block(self, n))
    with ckpt.open(tmp_path / "m") as checkpoint:
        assert checkpoint["1234"] == 1234
    assert len(decoded) == 1


def test_slice_keys():
    assert slice_key(b"x", [(2, 2), WHOLE_AXIS]).hex(" ") == "00 78 00 01 01 02 82 82 80 7f"
    assert slice_key(b"\0\xff", []).hex(" ") == "00 00 ff ff 00 00 01 00"
    assert slice_key(b"", [(63, 64), (8191, 8192)]).hex()[10:] == "bfc040dfffe02000"


def test_string_layout():
    assert encode_objects(np.array([b"ab", b""], object), STRING)[0].hex() == "020078270b346162"
    assert encode_objects(np.array([], object), STRING)[0].hex() == "d8ea82a2"


@st.composite
def entries(draw):
    info = TensorInfo(draw(st.sampled_from(list(BY_CODE.values()))), draw(shapes))
    size = draw(st.sampled_from([info.nbytes, info.nbytes, 7]))
    offset = draw(st.integers(0, 2**63 - 1) | st.integers(0, 1 << 20))
    piece = Piece(draw(st.integers(0, 200)), offset, size, draw(st.integers(0, 2**32 - 1)))
    sums = Sums(digest=draw(st.just(b"") | st.binary(min_size=15, max_size=17)))
    value = bytearray(encode_entry(Entry(info, piece, (), sums)))
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        value[draw(st.integers(0, len(value) - 1))] = draw(st.integers(0, 255))
    return bytes(value)


@given(st.lists(entries() | st.binary(max_size=12), min_size=1, max_size=30))
def test_bulk_decoding_agrees_with_protobuf(values):
    spans = spans_of(values)._replace(keys=list(map(str, range(len(values)))))
    infos, rows, digests = decode_columns(spans, 150)
    for key, value, info, row in zip(spans.keys, values, infos, rows, strict=True):
        if info is not None:
            sums = Sums(digest=digests.get(key, b""))
            assert decode_entry(value, 150) == Entry(info, Piece(*row), (), sums)


@pytest.mark.parametrize("piece", [Piece(0, 0, 24, 1), Piece(130, 1 << 40, 24, 2**32 - 1)])
@pytest.mark.parametrize("sums", [Sums(), Sums(digest=bytes(range(16)))])
def test_ordinary_entries_are_decoded_in_bulk(piece, sums):
    info = TensorInfo(BY_NAME["float32"], (2, 3))
    spans = spans_of([encode_entry(Entry(info, piece, (), sums))])._replace(keys=["w"])
    infos, rows, _ = decode_columns(spans, 131)
    assert (infos, rows.tolist()) == ([info], [list(piece)])


sizes = st.sampled_from([0, 127, 128]) | st.integers(0, 2**62)
pieces = st.builds(Piece, st.integers(0, 99_999), sizes, sizes, st.integers(0, 2**32 - 1))


@given(
    st.lists(
        st.builds(
            Entry,
            st.builds(TensorInfo, st.just(STRING), shapes),
            pieces,
            st.just(()),
            st.just(Sums()),
        )
    )
)
def test_bulk_encoding_agrees_with_protobuf(entries):
    infos, stored = [entry.info for entry in entries], [entry.piece for entry in entries]
    rows = np.array(stored, np.int64).reshape(-1, 4)
    assert encode_columns(infos, rows) == list(map(encode_entry, entries))
