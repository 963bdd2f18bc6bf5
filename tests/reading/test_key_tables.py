"""A key table that is damaged, or another dataset's, is never believed."""

import shutil

import pytest

import shardkit
from shardkit.format import keys
from tests.support import inline
from tests.support.sources import class_names, snapshot, write_tree

TABLE = "keys/00001.parquet"


@pytest.mark.slow
def test_no_flipped_bit_hides_a_key(source, dest, monkeypatch):
    monkeypatch.setattr(keys, "ROWS_PER_GROUP", 3)
    names = list(write_tree(source, class_names(6)))
    inline.pack(source, dest)
    data, refused = (dest / TABLE).read_bytes(), 0
    for at, byte in enumerate(data):
        (dest / TABLE).write_bytes(data[:at] + bytes([byte ^ 1 << at % 3]) + data[at + 1 :])
        train = shardkit.open_dataset(dest)["train"]
        try:
            assert [train.get(name).key for name in names] == names
        except shardkit.DamagedDataset:
            refused += 1
    assert refused > len(data) / 2


@pytest.fixture
def mixed_up(source, dest, tmp_path):
    """The table of a dataset that differs in one meta value, and so has the same footer."""
    write_tree(source, ["1.jpg", "2.jpg"])
    for folder, weight in ((tmp_path / "other", 99), (dest, 3)):
        (source / "list.csv").write_text(f"path,label,weight\n1.jpg,cat,{weight}\n")
        inline.pack(source / "list.csv", folder)
    shutil.copy(tmp_path / "other" / TABLE, dest / TABLE)
    return dest


def test_an_append_refuses_the_table_of_another_dataset(source, mixed_up):
    (source / "more.csv").write_text("path,label,weight\n2.jpg,cat,4\n")
    before = snapshot(mixed_up, "manifest.json")
    with pytest.raises(shardkit.DamagedDataset, match=f"{TABLE} is damaged"):
        inline.pack(source / "more.csv", mixed_up, append=True)
    assert snapshot(mixed_up, "manifest.json") == before
    assert shardkit.repair(mixed_up).ok
    inline.pack(source / "more.csv", mixed_up, append=True)
    assert sorted(r.meta["weight"] for r in shardkit.open_dataset(mixed_up)["train"]) == [3, 4]


def test_a_repack_refuses_the_table_of_another_dataset(mixed_up, tmp_path):
    with pytest.raises(shardkit.DamagedDataset, match=f"{TABLE} is damaged"):
        inline.pack(mixed_up, tmp_path / "again")


def test_a_table_is_rebuilt_without_the_columns_of_later_commits(source, dest):
    write_tree(source, ["1.jpg", "2.jpg"])
    (source / "one.csv").write_text("path,label,zoom\n1.jpg,cat,2\n")
    (source / "two.csv").write_text("path,label,age\n2.jpg,cat,7\n")
    inline.pack(source / "one.csv", dest)
    inline.pack(source / "two.csv", dest, append=True)
    before = (dest / TABLE).read_bytes()
    (dest / TABLE).unlink()
    assert shardkit.repair(dest).ok
    assert (dest / TABLE).read_bytes() == before
