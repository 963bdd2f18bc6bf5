"""Tables in memory as the source, and the account of how a source was read."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from tests.support import inline
from tests.support.sources import snapshot, write_tree

COLUMNS = {
    "path": ["a.jpg", "b.jpg", None, "c.jpg"],
    "label": ["cat", "dog", "dog", "cat"],
    "score": [0.5, None, 1.0, 2.0],
    "tags": [["x", "y"], [], ["z"], ["z"]],
    "box": [{"name": "n"}] * 4,
}
TABLES = {
    "arrow": lambda: pa.table(COLUMNS),
    "reader": lambda: pa.table(COLUMNS).to_reader(),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[7, 3, 5, 1]).astype({"label": "category"}),
    "polars": lambda: pl.DataFrame(COLUMNS).cast({"label": pl.Categorical}),
    "pandas-paths": lambda: pd.DataFrame(
        COLUMNS | {"path": [name and Path(name) for name in COLUMNS["path"]]}
    ),
    "polars-lazy": lambda: pl.LazyFrame(COLUMNS),
    "duckdb": lambda: pytest.importorskip("duckdb").from_arrow(pa.table(COLUMNS)),
}


@pytest.fixture(autouse=True)
def photos(source):
    write_tree(source, ["a.jpg", "b.jpg", "c.jpg"])


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_shards_of_its_list(source, dest, tmp_path, kind):
    pd.DataFrame(COLUMNS).to_json(source / "l.jsonl", orient="records", lines=True)
    inline.pack(source / "l.jsonl", tmp_path / "listed")
    summary = inline.pack(TABLES[kind](), dest, image_root=source)
    assert snapshot(dest, "*.tfrecord") == snapshot(tmp_path / "listed", "*.tfrecord")
    assert summary.warnings == ["Left out 1 row without a path, starting with row 3 of the table."]


def test_a_table_is_resumed_only_with_the_same_rows(source, dest, monkeypatch):
    monkeypatch.chdir(source)
    table = pa.table({"file": ["a.jpg", "b.jpg"], "label": ["cat", "dog"]})
    inline.planned(table, dest)
    with pytest.raises(shardkit.ShardkitError, match="the rows differ"):
        inline.pack(table.set_column(1, "label", [["dog", "cat"]]), dest)
    shardkit.pack(table, dest, workers=2)
    assert inline.pack(table, dest).status == "up_to_date"
    inline.pack(pa.table({"file": ["c.jpg"], "label": ["owl"]}), dest, append=True)
    assert inline.contents(dest) == {"train": {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "owl"}}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"path": ["a.jpg", 3.5]}), "cannot be read as a table.*path"),
        (pd.DataFrame({"path": []}), "no rows"),
        (pa.table({"image": [{"bytes": b"x"}], "label": [1]}), "holds the images"),
    ],
)
def test_a_table_that_cannot_be_packed_says_why(source, dest, table, message):
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(table, dest, image_root=source)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_pack_shows_how_it_read_the_source(source, dest, flags):
    (source / "l.csv").write_text(
        "file,breed,split\na.jpg,cat,train\nb.jpg,cat,train\nc.jpg,cat,val"
    )
    result = CliRunner().invoke(
        app, ["pack", str(source / "l.csv"), str(dest), "--workers=1", *flags]
    )
    for line in (
        "Path from column 'file'",
        "Label from column 'breed'",
        "Split from column 'split'",
        "c.jpg -> val, cat",
        "Classes of train: cat (2)",
        "Classes of val: cat (1)",
    ):
        assert line in result.output
