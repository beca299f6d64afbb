"""The page cache gives a file's own bytes, in few fetches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.formats.common.cursor import Cursor
from ckpt.storage.pages import Pages

DATA = bytes(range(100))


def counted(fetches, data=DATA):
    def fetch(offset, size):
        assert 0 <= offset < offset + size <= len(DATA)
        fetches.append((offset, size))
        return data[offset : offset + size]

    return fetch


@given(
    reads=st.lists(st.tuples(st.integers(0, 110), st.integers(0, 40))),
    forward=st.booleans(),
    head=st.integers(0, 100),
)
def test_any_reads_give_the_files_bytes(reads, forward, head):
    pages = Pages(counted([]), len(DATA), 16, forward=forward, head=DATA[:head])
    for offset, size in reads:
        assert pages.peek(offset, size) == DATA[offset : offset + size]


def test_each_page_is_fetched_once_in_any_order():
    pages = Pages(counted(fetches := []), len(DATA), 16)
    for offset in [*range(96, -1, -7), *range(0, 96, 5)]:
        pages.read(offset, 4)
    assert sorted(fetches) == [(start, min(16, 100 - start)) for start in range(0, 100, 16)]


def test_a_cursor_fetches_from_where_it_lands_and_nothing_twice():
    cursor = Cursor(counted(fetches := []), 0, len(DATA), 16, DATA[:4])
    assert cursor.read(4) == DATA[:4]
    cursor.skip(26)
    assert [cursor.varint() for _ in range(20)] == list(range(30, 50))
    assert cursor.read(40) == DATA[50:90]
    assert fetches == [(30, 16), (46, 16), (62, 28)]


def test_a_file_that_shrinks_is_not_read_short():
    pages = Pages(counted([], DATA[:50]), len(DATA), 16)
    with pytest.raises(ValueError, match="became shorter"):
        pages.read(45, 10)
