import io
import tracemalloc
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamprof.base.files import scratch_file
from streamprof.readers.io import spill
from streamprof.readers.io.spill import Sorter, TextTable, make_rows

ROW = np.dtype([("t", "i8"), ("rank", "i1"), ("serial", "i8")])

batches = st.lists(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 1))), max_size=30)


@given(batches, st.integers(1, 20), st.integers(2, 5))
def test_rows_come_out_as_from_a_stable_sort_in_memory(batches, run_rows, fan_in):
    with mock.patch.multiple(spill, RUN_ROWS=run_rows, FAN_IN=fan_in, CHUNK_ROWS=3):
        sorter, added = Sorter(io.BytesIO(), ROW, ("t", "rank")), []
        for batch in batches:
            rows = [(*keys, len(added) + i) for i, keys in enumerate(batch)]
            sorter.add(np.array(rows, ROW))
            added += rows
        assert len(sorter) == len(added)
        pairs = list(zip(sorter, sorter, strict=True))
    for side in (0, 1):
        assert [row for pair in pairs for row in pair[side].tolist()] == sorted(added)


def test_memory_stays_far_below_the_size_of_the_rows():
    random = np.random.default_rng(0)
    tracemalloc.start()
    with scratch_file() as file, mock.patch.object(spill, "RUN_ROWS", 2**13):
        sorter = Sorter(file, ROW, ("t",))
        for _ in range(200):
            sorter.add(make_rows(ROW, 2000, t=random.integers(0, 10**9, 2000)))
        count = sum(len(rows) for rows in sorter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400_000
    assert peak < count * ROW.itemsize / 5


@given(st.lists(st.text(max_size=5)))
def test_every_text_comes_back_though_few_stay_in_memory(texts):
    with mock.patch.object(spill, "CACHED_TEXT", 250):
        table = TextTable(io.BytesIO())
        numbers = [table[text] for text in texts]
    assert [table.text(number) for number in numbers] == texts
    assert len(table) <= 3
