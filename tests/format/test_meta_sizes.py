"""The planner weighs meta without encoding it, and must get the encoder's sizes exactly."""

import pyarrow as pa
import pytest

from shardkit.format import meta_sizes
from shardkit.format.example import encode_meta_rows
from shardkit.format.keys import META_TYPES

TEXTS = ["", "é" * 64, *("a" * n for n in (*range(100, 130), 16_384))]
ITEMS = {
    "int": [0, -1, -(2**63), *(2**bits - less for bits in range(63) for less in (0, 1))],
    "float": [0.5, float("nan"), float("inf"), 0.1, 1e300, 1e-300],
    "bool": [True, False],
    "string": TEXTS,
    "json": TEXTS,
}


@pytest.mark.parametrize("kind", sorted(set(META_TYPES) - {"bytes"}))
def test_the_sizes_are_the_encoders(kind, monkeypatch):
    monkeypatch.setattr(meta_sizes, "_BATCH", 7)
    items = ITEMS[kind.removeprefix("list<").removesuffix(">")]
    if kind.startswith("list"):
        items = [[], *([item] for item in items), *(items[:n] * n for n in range(12))]
    values = pa.chunked_array([[None] * 8, items, [], [None, *items]], META_TYPES[kind])
    table, types = pa.table({"meta/größe": values, "meta/b": values}), {"größe": kind, "b": kind}
    for rows in (table, table[11:], table[:0]):
        expected = [len(meta) for meta in encode_meta_rows(rows, types)]
        assert meta_sizes.meta_sizes(rows, types).tolist() == expected
