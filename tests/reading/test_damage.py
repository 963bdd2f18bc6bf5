"""on_damage="skip"."""

import os

import numpy as np
import pytest

import shardkit
from shardkit.loading import feed, windows
from tests.support import inline
from tests.support.sources import flip_bit, jpeg, write_tree

SHARD, INDEX = "train-00001.tfrecord", "index/train-00001.parquet"
FAULTS = {
    "flipped": (lambda root: flip_bit(root / SHARD, -200), [35]),
    "cut": (lambda root: os.truncate(root / SHARD, (root / SHARD).stat().st_size - 9), [35]),
    "missing": (lambda root: os.unlink(root / SHARD), range(18, 36)),
    "no index": (lambda root: os.unlink(root / INDEX), range(18, 36)),
}


@pytest.mark.parametrize("whole_indexes", [True, False])
@pytest.mark.parametrize("options", [{}, {"image_size": 8}, {"transform": lambda i: i.size}])
@pytest.mark.parametrize("fault", FAULTS)
def test_ranks_stay_in_step_and_only_the_damaged_records_are_lost(
    copy, train, caplog, monkeypatch, fault, options, whole_indexes
):
    monkeypatch.setattr(windows._Reader, "_is_index_worthwhile", lambda *_: whole_indexes)
    damage, lost = FAULTS[fault]
    damage(copy)
    split, labels = shardkit.open_dataset(copy)["train"], {r.key: r.label for r in train}
    given, skipped = [], 0
    for rank in range(2):
        place = {"rank": rank, "world_size": 2, "remainder": "pad", "memory": "60KB"}
        loader = split.loader(13, on_damage="skip", **place, **options)
        batches = list(loader)
        assert [len(batch) for batch in batches] == [13] * 4
        for batch in batches:
            assert batch.labels.tolist() == [labels[key] for key in batch.keys]
            given += np.array(batch.keys)[batch.valid].tolist()
            if not options:
                assert batch.images == [train.get(key).image for key in batch.keys]
        skipped += loader.stats.skipped
    lost_keys = {train[n].key for n in lost}
    assert (sorted(given), skipped) == (sorted(labels.keys() - lost_keys), len(lost))
    assert all(name in caplog.text for name in ([INDEX] if fault == "no index" else lost_keys))


@pytest.mark.parametrize("options", [{"image_size": 8}, {"transform": lambda i: i.resize((8, 8))}])
def test_with_no_sound_record_at_all_a_batch_is_blank_and_unlabelled(source, dest, caplog, options):
    write_tree(source, {"a/cut.jpg": jpeg(0, 64, 64)[:1200] + b"\xff\xc4\x00\x03\xff\xff\xd9"})
    inline.pack(source, dest, check="header")
    (batch,) = shardkit.open_dataset(dest)["train"].loader(1, on_damage="skip", **options)
    assert (batch.images.shape, batch.labels[0], batch.valid[0]) == ((1, 8, 8, 3), -1, False)
    assert "a/cut.jpg does not decode" in caplog.text


def test_a_batch_without_a_sound_record_repeats_another(copy, train):
    os.unlink(copy / SHARD)
    options = {"on_damage": "skip", "shuffle": False, "sample_transform": lambda _, r: r.label}
    batches = list(shardkit.open_dataset(copy)["train"].loader(1, memory="9KB", **options))
    assert [n for n, batch in enumerate(batches) if not batch.valid[0]] == list(range(18, 36))
    assert all(b.images[0] == b.labels[0] == train.get(b.keys[0]).label for b in batches)


def test_damage_past_the_limit_is_raised(copy, monkeypatch):
    monkeypatch.setattr(feed, "_MIN_SKIPPED", 17)
    os.unlink(copy / SHARD)
    with pytest.raises(shardkit.DamagedDataset, match=f"More than 17 records.*{SHARD} is missing"):
        list(shardkit.open_dataset(copy)["train"].loader(103, on_damage="skip"))
