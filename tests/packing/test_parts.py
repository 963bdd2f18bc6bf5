"""A source that is planned in parts gives what one task would, but for the order of its shards."""

import json
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import shardkit
from shardkit.commit.protocol import CommitProtocol
from shardkit.errors import StorageError
from shardkit.format import layout
from shardkit.planning import levelling
from shardkit.sources import base, columns
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import Round, shelf_for, start_plan
from shardkit.stages.write import write_shard, write_tasks
from tests.packing.test_balance import SIZES, spread
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree

NAMES = class_names(45, prefix="train/") + class_names(9, prefix="val/")
BROKEN = {"train/cat/broken.jpg": b"no image", "val/owl/empty.jpg": b"", "notes.txt": b"notes"}


@pytest.fixture
def in_parts(monkeypatch):
    return lambda images=20: monkeypatch.setattr(base, "PART_IMAGES", images)


@pytest.fixture
def packed(source, dest, in_parts):
    write_tree(source, NAMES)
    write_tree(source, BROKEN)
    in_parts()
    inline.pack(source, dest, num_shards="train=9,val=2")
    return dest


def outcome(source, dest, **options):
    try:
        summary = inline.pack(source, dest, **options)
    except shardkit.ShardkitError as refusal:
        return str(refusal).replace(str(dest), "DEST")
    said = summary.status, summary.classes, summary.skipped, summary.ignored, summary.warnings
    counts = summary.known, summary.reading.get("counts"), summary.reading.get("roles")
    return said, counts, inline.contents(dest), (dest / "skipped.jsonl").read_text()


MANY = class_names(24)
LAYOUTS = {
    "splits": ([*NAMES, "train/rare/1.jpg", "val/only_here/1.jpg"], {}),
    "numbers": (class_names(24, ["0", "1", "10", "2"]), {}),
    "a stray among numbers": ([*class_names(24, "0123"), "misc/1.jpg"], {}),
    "train as a class": (class_names(24, ["train", "bus", "car", "van"]), {}),
    "an unlabelled image": ([*MANY, "loose.jpg"], {}),
    "an unlabelled split": ([*NAMES[:24], "test/1.jpg", "test/2.jpg"], {}),
    "one deep folder": ([*MANY, "cat/young/1.jpg"], {}),
    "twin classes": ([*MANY, "caf\u00e9/1.jpg", "cafe\u0301/2.jpg"], {}),
    "a rare extension": ([*MANY, "cat/1.ppm", ".cache/1.jpg"], {}),
    "groups": (MANY, {"split": "train=0.7,val=0.3", "group_pattern": r"(\d)\.jpg"}),
    "stratified": (MANY, {"split": "train=0.5,val=0.5", "stratify": True}),
    "a pattern": ([*MANY, "cat/x.jpg"], {"label_pattern": r"(\d)\.jpg"}),
    "one split twice": (NAMES, {"split_name": "every"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_splits_warnings_and_refusals_are_those_of_one_part(
    layout, source, tmp_path, in_parts
):
    names, options = LAYOUTS[layout]
    write_tree(source, names)
    whole = outcome(source, tmp_path / "whole", **options)
    in_parts(10)
    assert outcome(source, tmp_path / "parts", **options) == whole
    assert inline.work_files(snapshot(tmp_path / "parts")) == []


def test_appends_and_checks_end_as_with_one_part(source, tmp_path, in_parts):
    def both(**options):
        in_parts(10**7)
        whole = outcome(source, tmp_path / "whole", **options)
        in_parts()
        assert outcome(source, tmp_path / "parts", **options) == whole
        return whole

    write_tree(source, NAMES)
    write_tree(source, BROKEN)
    (drop := tmp_path / "drop.txt").write_text("train/dog/1.jpg\ntrain/ant/later.jpg\n")
    both(exclude=str(drop))
    assert both(exclude=str(drop))[0][0] == "up_to_date"
    write_tree(source, [*class_names(20, ["ant"], "train/"), "train/ant/later.jpg"])
    write_tree(source, ["train/cat/broken.jpg"])
    (source / NAMES[0]).unlink()
    assert all(word in both() for word in ("20 new", "1 changed", "1 gone"))
    stored = both(append=True)[2]["train"]
    assert "train/cat/broken.jpg" in stored and "train/ant/later.jpg" not in stored
    write_tree(source, {NAMES[5]: jpeg("another", 90)})
    assert f"1 key in the dataset now stand for another file, label or split: {NAMES[5]}" in both(
        append=True
    )


def test_a_few_new_images_in_a_large_source_keep_their_bytes_and_format_1(
    source, tmp_path, in_parts
):
    write_tree(source, NAMES)
    (drop := tmp_path / "drop.txt").write_text("train/ant/3.jpg\n")
    for name in ("whole", "parts"):
        inline.pack(source, tmp_path / name, exclude=str(drop))
    write_tree(source, [*class_names(12, ["ant", "cat"], "train/"), "train/ant/3.jpg"])
    write_tree(source, BROKEN)
    inline.pack(source, tmp_path / "whole", append=True, num_shards=2)
    in_parts()
    inline.pack(source, tmp_path / "parts", append=True, num_shards=2)
    for pattern in ("train-*", "keys/*", "skipped.jsonl"):
        assert snapshot(tmp_path / "parts", pattern) == snapshot(tmp_path / "whole", pattern)
    assert json.loads((tmp_path / "parts/manifest.json").read_text())["format_version"] == 1


def test_a_listing_of_many_other_files_keeps_the_bytes_of_one_part(source, tmp_path, in_parts):
    write_tree(source, [*MANY, *(f"cat/{n}.json" for n in range(24))])
    inline.pack(source, tmp_path / "whole", num_shards=3)
    in_parts(24)
    inline.pack(source, tmp_path / "parts", num_shards=3)
    for pattern in ("train-*", "keys/*"):
        assert snapshot(tmp_path / "parts", pattern) == snapshot(tmp_path / "whole", pattern) != {}


def test_every_key_is_found_and_each_shard_is_in_hash_order(packed):
    assert json.loads((packed / "manifest.json").read_text())["format_version"] == 2
    assert len(list(packed.glob("keys/*"))) == 3
    data = shardkit.open_dataset(packed)
    assert all(data[name.partition("/")[0]].get(name).image for name in NAMES)
    assert data["train"].get("train/cat/broken.jpg") is None
    for number in range(9):
        digests = columns.hashes(data["train"]._shards.index(number).keys, 0).tolist()
        assert digests == sorted(digests)
    assert shardkit.verify(packed).ok


def test_any_one_file_of_such_a_dataset_is_repaired(packed):
    before, stored = snapshot(packed, "[tsv]*"), inline.contents(packed)
    # The last shard of a split draws on every part.
    for name in [*snapshot(packed, "keys/*"), "train-00008.tfrecord", "skipped.jsonl"]:
        (packed / name).unlink()
        assert shardkit.repair(packed).repaired == [name]
    assert snapshot(packed, "[tsv]*") == before
    data = shardkit.open_dataset(packed)
    assert all(data[split].get(key).key == key for split in stored for key in stored[split])


def test_a_resumed_run_and_any_workers_give_the_same_bytes(packed, source, tmp_path):
    options = {"num_shards": "train=9,val=2"}
    for task in write_tasks(inline.planned(source, tmp_path / "resumed", **options))[::2]:
        write_shard(task)
    inline.pack(source, tmp_path / "resumed", **options)
    shardkit.pack(source, tmp_path / "pool", workers=2, **options)
    for other in (tmp_path / "resumed", tmp_path / "pool"):
        for pattern in ("*.tfrecord", "keys/*"):
            assert snapshot(other, pattern) == snapshot(packed, pattern)
        assert inline.work_files(snapshot(other)) == []


def test_a_claim_that_is_repeated_after_an_error_still_has_its_parts(
    source, dest, in_parts, monkeypatch
):
    write_tree(source, NAMES)
    in_parts()
    run = begin(Job.of(source, dest, {}))
    step = start_plan(run, map(run.source.list_part, run.source.parts(2)), shelf_for(run))
    while isinstance(step, Round):
        last = partial(step.then, [task() for task in step.tasks])
        with monkeypatch.context() as patched, suppress(StorageError):
            patched.setattr(CommitProtocol, "claim", Mock(side_effect=StorageError("Outage.")))
            last()
        step = last()
    inline.finished(step)
    assert sorted(key for keys in inline.contents(dest).values() for key in keys) == sorted(NAMES)


def test_a_dry_run_in_parts_forecasts_the_shards_and_writes_nothing(source, dest, in_parts):
    write_tree(source, NAMES)
    in_parts()
    forecast = inline.pack(source, dest, num_shards="train=9,val=2", dry_run=True)
    assert {n: (s.records, s.shards) for n, s in forecast.splits.items()} == {
        "train": (45, 9),
        "val": (9, 2),
    }
    assert not dest.exists()


def test_a_source_past_the_limit_is_refused_and_leaves_nothing(source, dest, in_parts, monkeypatch):
    write_tree(source, NAMES)
    in_parts()
    monkeypatch.setattr(base, "MAX_IN_PARTS", 50)
    with pytest.raises(shardkit.ShardkitError, match="more than 50 images"):
        inline.pack(source, dest)
    assert not dest.exists()


def test_more_shards_than_five_digits_hold_make_format_2(source, dest, monkeypatch):
    monkeypatch.setattr(layout, "FIVE_DIGIT_SHARDS", 3)
    write_tree(source, MANY[:8])
    inline.pack(source, dest, num_shards=4)
    assert json.loads((dest / "manifest.json").read_text())["format_version"] == 2
    assert layout.shard_name("train", 100_000) == "train-100000.tfrecord"


@pytest.mark.parametrize("kind", SIZES)
@settings(max_examples=15, suppress_health_check=[HealthCheck.filter_too_much])
@given(
    seed=st.integers(0, 2**32),
    shards=st.integers(1, 120),
    each=st.floats(200, 600),
    parts=st.integers(2, 9),
)
def test_shards_of_several_parts_are_within_one_record_and_a_thousandth(
    kind, seed, shards, each, parts
):
    rng = np.random.default_rng(seed)
    weights = SIZES[kind](rng, int(shards * each)).astype(np.int64)
    lightest_others = np.sort(weights)[: 3 * int(each)].mean() * each
    assume(weights.max() + lightest_others < 0.9 * weights.sum() / shards)
    pieces = np.split(weights, np.sort(rng.integers(0, len(weights), parts - 1)))
    shares = levelling.share_out("train", range(shards), len(weights), int(weights.sum()), pieces)
    shard = np.concatenate(list(map(levelling.shards_of, pieces, shares)))
    assert np.ptp(np.bincount(shard, minlength=shards)) <= 1
    assert spread(weights, shard) <= 0.001
