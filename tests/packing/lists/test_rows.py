import io
import json
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import pytest
from apache_beam import Row
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.index import open_parquet
from shardkit.options import PackOptions
from shardkit.sources.lists.source import RowsSource, rows_table


class Photo(NamedTuple):
    path: str
    label: str
    score: float


def inventory_of(root, *batches, **keywords):
    options = PackOptions(image_root=root, **keywords)
    tables = []
    for batch in batches:
        pq.write_table(rows_table(batch, options), file := io.BytesIO())
        tables.append(open_parquet(file).read(use_threads=False))
    return RowsSource(options).inventory(tables, {})


def test_every_kind_of_row_is_understood(images):
    rows = [
        {"path": Path("cat/1.jpg"), "label": "cat", "meta": {"score": np.float32(0.5)}},
        Photo(f"{images}/cat/2.jpg", "cat", 1),
        Row(path="dog/3", label="dog", meta=Row(score=2.5, label="raw", size="large")),
    ]
    found = inventory_of(images, rows)
    by_key = found.table.sort_by("key").to_pydict()
    assert found.meta == {"label": "string", "score": "float", "size": "string"}
    assert by_key["key"] == ["cat/1.jpg", "cat/2.jpg", "dog/3.jpg"]
    assert (by_key["label"], by_key["size"]) == (["cat", "cat", "dog"], [5, 5, 5])
    assert by_key["meta/score"] == [0.5, 1.0, 2.5]


MIXED = [
    {"path": "cat/1.jpg", "label": 3, "split": "train", "a": 1, "b": [], "c": 1},
    {"path": "cat/2.jpg", "label": 3.0, "meta": {"a": 0.5}, "b": [1], "c": 2.5},
    {"path": "./cat/2.jpg", "label": "3", "a": 0.5, "b": [1], "c": 2.5, "meta": None},
    {"path": "dog/3.jpg", "label": None, "split": "test", "c": "x"},
    {"path": "gone.jpg", "label": 4, "d": True},
]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.permutations(MIXED), cuts=st.lists(st.integers(0, len(MIXED)), max_size=4))
def test_order_and_grouping_of_batches_change_nothing(images, rows, cuts):
    edges = [0, *sorted(cuts), len(rows)]
    found = inventory_of(images, *(rows[a:b] for a, b in pairwise(edges)))
    assert found == inventory_of(images, MIXED)
    assert found.meta == {"a": "float", "b": "list<int>", "c": "json", "d": "bool"}
    assert [c and json.loads(c) for c in found.table["meta/c"].to_pylist()] == [2.5, 1, "x", None]
    assert found.table["reason"].to_pylist() == [None, None, None, "missing"]


def test_sizes_in_the_rows_replace_the_listing(gcs):
    rows = [{"path": "gs://bucket/in/a.jpg", "size": 9, "generation": 2**60, "label": "a"}]
    found = inventory_of("gs://bucket/in", rows)
    assert found.table.to_pylist() == [{"key": "a.jpg", "label": "a", "size": 9, "version": 2**60}]
    assert not gcs.log


def test_options_name_other_fields(images):
    rows = [{"uri": "cat/1.jpg", "kind": "a", "x": 1, "meta": {"who": "p1", "y": 2}}]
    options = {"path_column": "uri", "label_column": "kind", "group_column": "who"}
    found = inventory_of(images, rows, meta_columns=["y"], **options)
    (row,) = found.table.drop_columns(["size", "version"]).to_pylist()
    assert row == {"key": "cat/1.jpg", "label": "a", "group": "p1", "meta/y": 2}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([("cat/1.jpg", "cat")], "must be a dict"),
        ([{"file": "cat/1.jpg"}], "has no 'path'"),
        ([{"path": "../x.jpg"}], "outside the image root"),
        ([{"path": "cat/1.jpg", "x": object()}], "'x'.*object"),
        ([{"path": "cat/1.jpg", "size": "large"}], "not a whole number"),
        ([{"path": "cat/1.jpg", "x": 1, "meta": {"x": 2}}], "both"),
        ([{"path": "cat/1.jpg", "label": "a"}, {"path": "cat/1.jpg", "label": "b"}], "twice"),
    ],
)
def test_bad_rows_are_refused(images, rows, message):
    with pytest.raises(ShardkitError, match=message):
        inventory_of(images, rows)


def test_rows_need_a_root():
    with pytest.raises(UsageError, match="image_root"):
        RowsSource(PackOptions())
