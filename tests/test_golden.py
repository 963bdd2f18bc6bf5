"""A dataset in each format. None is ever written again: every release must open them."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import shardkit
from shardkit.format import layout
from tests.support import inline
from tests.support.sources import snapshot, write_tree

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = json.loads((GOLDEN / "format-1.json").read_text())


def described(data):
    return {
        name: [
            [r.key, hashlib.sha256(r.image).hexdigest(), r.label, r.width, r.height, r.meta]
            for r in split
        ]
        for name, split in data.items()
    }


def test_format_1_opens_whole():
    data = shardkit.open_dataset(GOLDEN / "format-1")
    assert (data.version, data.classes) == (2, ["cat", "hibou é", "ant"])
    assert described(data) == EXPECTED
    assert all(split.get(r.key) == r for split in data.values() for r in split)
    first = shardkit.open_dataset(GOLDEN / "format-1", version=1)
    assert described(first) == {"train": EXPECTED["train"][:4], "val": EXPECTED["val"]}
    assert shardkit.info(GOLDEN / "format-1")["left_out"] == {"empty": 1}
    assert shardkit.verify(GOLDEN / "format-1").ok


def test_format_1_can_be_appended_to(source, dest):
    shutil.copytree(GOLDEN / "format-1", dest)
    write_tree(source, ["bee/new.jpg"])
    assert inline.pack(source, dest, append=True).classes[3:] == ["bee"]
    assert described(shardkit.open_dataset(dest, version=2)) == EXPECTED


def test_the_order_and_the_bytes_of_records_have_not_changed(dest):
    # Repair rebuilds shards from this order and encoding.
    inline.pack(GOLDEN / "format-1", dest)
    assert snapshot(dest, "val-*") == snapshot(GOLDEN / "format-1", "val-*")


def test_format_2_with_a_key_table_in_parts_opens_whole_and_grows(source, dest):
    shutil.copytree(GOLDEN / "format-2", dest)
    data = shardkit.open_dataset(dest)
    assert described(data) == json.loads((GOLDEN / "format-2.json").read_text())
    assert all(split.get(r.key) == r for split in data.values() for r in split)
    assert len(snapshot(dest, "keys/*")) == 3 and shardkit.verify(dest).ok
    write_tree(source, ["bee/new.jpg"])
    assert inline.pack(source, dest, append=True).classes == ["cat", "dog", "bee"]


def test_a_release_that_knows_only_format_1_refuses_format_2_by_name(monkeypatch):
    monkeypatch.setattr(layout, "FORMAT_VERSION", 1)
    with pytest.raises(shardkit.ShardkitError, match=r"is in format 2.*Upgrade shardkit"):
        shardkit.open_dataset(GOLDEN / "format-2")
