"""Images that cannot be packed are named, and too many of them stop the commit."""

import pytest

import shardkit
from shardkit.stages import write
from shardkit.stages.write import write_tasks
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree


def broken(count):
    return {f"cat/bad{n}.jpg": jpeg()[:-150] for n in range(count)}


def test_shards_left_empty_are_dropped_and_keys_still_found(source, dest):
    files = write_tree(source, class_names(4))
    write_tree(source, broken(6))
    summary = inline.pack(source, dest, num_shards=10)
    assert list(snapshot(dest, "train-*")) == [f"train-0000{n}.tfrecord" for n in range(4)]
    assert inline.skipped(dest) == dict.fromkeys(broken(6), "truncated")
    assert summary.skipped == {"truncated": 6}
    train = shardkit.open_dataset(dest)["train"]
    assert {key: train.get(key).image for key in files} == files
    assert train.get("cat/bad0.jpg") is None


def test_past_the_limit_nothing_is_committed_and_going_on_rewrites_nothing(
    source, dest, monkeypatch
):
    write_tree(source, class_names(17))
    write_tree(source, broken(3))
    with pytest.raises(shardkit.TooManySkipped, match=r"(?s)truncated \(3\).*--max-skipped 3"):
        inline.pack(source, dest, max_skipped="10%", num_shards=2)
    assert [path.name for path in dest.iterdir()] == [".shardkit"]
    monkeypatch.delattr(write, "build_shard")
    assert inline.pack(source, dest, max_skipped=3, num_shards=2).packed == 17


def test_the_limit_is_per_split(source, dest):
    write_tree(source, class_names(30, prefix="train/"))
    write_tree(source, {"val/cat/1.jpg": jpeg(), "val/cat/2.jpg": b""})
    with pytest.raises(shardkit.TooManySkipped, match="1 of the 2 images of val"):
        inline.pack(source, dest, max_skipped="10%")


def test_a_hopeless_source_is_stopped_after_one_shard(source, dest):
    write_tree(source, {**broken(299), "dog/good.jpg": jpeg()})
    with pytest.raises(shardkit.TooManySkipped, match="Stopped early"):
        inline.pack(source, dest, num_shards=10)
    assert len(write_tasks(inline.planned(source, dest, num_shards=10))) == 9
    assert inline.pack(source, dest, num_shards=10, max_skipped="100%").packed == 1


def test_a_source_that_went_away_costs_no_image_once_it_is_back(source, dest, tmp_path):
    write_tree(source, class_names(30))
    run = inline.planned(source, dest, num_shards=3)
    source.rename(tmp_path / "away")
    with pytest.raises(shardkit.ShardkitError, match="not reachable"):
        inline.finished(run)
    (tmp_path / "away").rename(source)
    assert inline.pack(source, dest, num_shards=3).packed == 30


def test_packing_nothing_is_an_error_that_blocks_no_later_run(source, dest):
    write_tree(source, broken(2))
    with pytest.raises(shardkit.ShardkitError, match="Nothing was packed"):
        inline.pack(source, dest)
    write_tree(source, {"dog/1.jpg": jpeg()})
    assert inline.pack(source, dest, seed=3).packed == 1


def test_a_file_over_the_size_limit_is_never_opened(source, dest):
    write_tree(source, class_names(2))
    with open(source / "cat/huge.jpg", "wb") as file:
        file.truncate(10**11)
    assert inline.pack(source, dest).skipped == {"too_large": 1}
    assert "--max-image-bytes" in (dest / "skipped.jsonl").read_text()


def test_files_that_change_after_the_plan_are_not_packed_under_stale_facts(source, dest):
    write_tree(source, class_names(5))
    run = inline.planned(source, dest)
    (source / "cat/0.jpg").unlink()
    (source / "dog/1.jpg").write_bytes(jpeg(99, 40))
    inline.finished(run)
    assert inline.skipped(dest) == {"cat/0.jpg": "missing", "dog/1.jpg": "changed"}
