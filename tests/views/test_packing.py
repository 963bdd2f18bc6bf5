"""Views, updates and merges made permanent."""

import json
import shutil

import pytest

import shardkit
from shardkit import ShardkitError, UsageError, mix
from tests.support import inline
from tests.support.sources import flip_bit, snapshot, write_tree
from tests.views.conftest import names, pack_rows
from tests.views.test_views import VIEWS


def content(split):
    groups = dict(zip(*split.table(["key", "group"]).to_pydict().values(), strict=True))
    return split.classes, {record.key: (record, groups[record.key]) for record in split}


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "empty"])
def test_a_packed_view_holds_the_view_and_can_be_checked_and_repaired(name, pets, farm, tags, dest):
    view = VIEWS[name](pets, farm, tags)
    inline.pack(view, dest, num_shards=2)
    assert content(shardkit.open_dataset(dest)["train"]) == content(view)
    assert inline.pack(view, dest).status == "up_to_date"
    with pytest.raises(ShardkitError):
        inline.pack(view.select(range(1, len(view))), dest)
    sound = snapshot(dest, "train-*")
    flip_bit(dest / "train-00001.tfrecord", 300)
    shardkit.repair(dest)
    assert snapshot(dest, "train-*") == sound


def test_both_engines_pack_folds_as_splits(pets, farm, tmp_path):
    rest, held_out = mix([pets, farm], [1, 1]).fold(0, of=3)
    for name, runner in (("local", None), ("beam", "DirectRunner")):
        summary = shardkit.pack({"train": rest, "val": held_out}, tmp_path / name, runner=runner)
        assert "holds no weights" in summary.warnings[0]
    assert snapshot(tmp_path / "beam", "*.tfrecord") == snapshot(tmp_path / "local", "*.tfrecord")
    assert content(shardkit.open_dataset(tmp_path / "beam")["val"]) == content(held_out)


def test_an_unfinished_pack_goes_on_only_with_the_same_view(pets, pets_path, dest, tmp_path):
    plan = inline.planned(pets.select(range(9)), dest).plan
    with pytest.raises(ShardkitError, match="unfinished work of a different pack"):
        inline.planned(pets.select(range(8)), dest)
    assert inline.planned(pets.select(range(9)), dest).plan == plan

    fixes = tmp_path / "fixes.csv"
    fixes.write_text("key,label\np1.jpg,dog\n")
    inline.planned(pets_path, tmp_path / "fixed", update=fixes)
    fixes.write_text("key,label\np1.jpg,owl\n")
    with pytest.raises(ShardkitError, match="--update was a file with hash"):
        inline.planned(pets_path, tmp_path / "fixed", update=fixes)


def test_the_command_line_merges_updates_and_selects(pets_path, farm_path, dest, tmp_path):
    fixes = tmp_path / "fixes.csv"
    fixes.write_text("key,label,ok\np/p61.jpg,owl,true\nf/f0.jpg,owl,\nf/f1.jpg,dog,\n")
    options = "--key-prefixes", "p,f", "--keep-classes", "owl,dog", "--renumber", "--update", fixes
    result = inline.cli("pack", pets_path, farm_path, dest, *options, "--workers", 1)
    assert "Records changed by --update: label (2), meta/ok (1)" in result.stdout, result.stderr
    data = shardkit.open_dataset(dest)
    assert data.classes == ["owl", "dog"]
    assert (len(data["train"]), len(data["val"])) == (24 + 7, 4 + 1)
    assert (data["val"].get("p/p61.jpg").label, data["train"].get("f/f0.jpg").label) == (0, 0)


def test_a_share_is_of_each_split(pets_path, dest):
    summary = inline.pack(pets_path, dest, share="50%")
    assert {name: split.records for name, split in summary.splits.items()} == {
        "train": 30,
        "val": 5,
    }


def test_a_key_in_two_splits_is_updated_in_the_one_named(pets, dest, tmp_path):
    inline.pack({"train": pets, "val": pets.select(["p1.jpg"])}, tmp_path / "both")
    fixes = tmp_path / "fixes.jsonl"
    fixes.write_text(json.dumps({"key": "p1.jpg", "label": "owl"}))
    with pytest.raises(UsageError, match="add a column `split`"):
        inline.pack(tmp_path / "both", dest, update=fixes)
    fixes.write_text(json.dumps({"key": "p1.jpg", "label": "owl", "split": "val"}))
    assert inline.pack(tmp_path / "both", dest, update=fixes).updated == {"label": 1}
    assert [its["p1.jpg"] for its in inline.contents(dest).values()] == ["cat", "owl"]


def test_what_cannot_be_packed_is_refused(pets, pets_path, dest, source, tmp_path):
    write_tree(source, ["cat/1.jpg"])
    twin = shutil.copytree(pets_path, tmp_path / "twin")
    for given, where, options, message in (
        ([pets_path, twin], dest, {}, "more than once .* --key-prefixes"),
        ([pets_path, source], dest, {}, "Only datasets are merged"),
        (source, dest, {"share": 0.5}, "--share needs a dataset"),
        (pets.select([]), dest, {}, "No record is chosen"),
        (pets, pets_path / "inside", {}, "lies inside the source"),
    ):
        with pytest.raises(UsageError, match=message):
            inline.pack(given, where, **options)


def test_a_packed_view_keeps_its_labels_and_checks_later_images_in_full(tmp_path, source, dest):
    rows = [{"path": f"{name}.jpg", "label": name} for name in ("cat", "dog")]
    train = shardkit.open_dataset(pack_rows(tmp_path / "old", rows, first_label=1))["train"]
    inline.pack(train.select(classes=["dog"], renumber=True), dest)
    write_tree(source, ["dog/new.jpg"])
    inline.pack(source, dest, append=True)
    assert [c["options"]["check"] for c in shardkit.info(dest)["commits"]] == ["header", "decode"]
    train = shardkit.open_dataset(dest)["train"]
    assert train.classes == ["dog"] and len(names(train)) == 2


def test_datasets_are_merged_within_one_bucket(pets, farm, gcs, dest):
    for name, split in (("a/pets", pets.select(range(3))), ("farm", farm)):
        inline.pack(split, f"gs://bucket/{name}")
    remote = [shardkit.open_dataset(f"gs://bucket/{name}")["train"] for name in ("a/pets", "farm")]
    with pytest.raises(UsageError, match="these datasets lie apart"):
        inline.pack(mix([pets, remote[1]]), dest)
    inline.pack(["gs://bucket/a/pets", "gs://bucket/farm"], dest)
    assert content(shardkit.open_dataset(dest)["train"]) == content(mix(remote))


def test_records_without_a_label_are_not_dropped_beside_labelled_ones(pets, tmp_path, dest):
    bare = shardkit.open_dataset(pack_rows(tmp_path, [{"path": f"b{n}.jpg"} for n in range(3)]))
    partly = bare["train"].updated({"key": ["b1.jpg"], "label": ["cat"]})
    for view, count in ((partly, 2), (mix([pets, bare["train"]]), 3)):
        with pytest.raises(UsageError, match=f"train would have {count} records without a label"):
            inline.pack(view, dest)
    inline.pack({"train": pets, "test": bare["train"]}, dest)
    assert [len(shardkit.open_dataset(dest)[name]) for name in ("train", "test")] == [60, 3]
