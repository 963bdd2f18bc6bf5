import json
import logging
import pickle
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardkit
from shardkit.loading import windows
from tests.support import inline
from tests.support.sources import flip_bit, jpeg, write_tree
from tests.support.threads import watch_threads

GOLDEN = Path(__file__).parents[1] / "golden"
SMALL = "60KB"  # a few batches a window


def keys(batches):
    return [key for b in batches for key, valid in zip(b.keys, b.valid, strict=True) if valid]


@pytest.mark.parametrize("world_size", [1, 4, 13, 110])
def test_padded_ranks_step_alike_and_give_every_record_intact(train, world_size):
    given = []
    for rank in range(world_size):
        loader = train.loader(3, rank=rank, world_size=world_size, remainder="pad", memory=SMALL)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-103 // (3 * world_size))
        for batch in batches:
            rows = list(zip(batch.keys, batch.images, batch.labels, batch.meta, strict=True))
            assert len(rows) == len(batch) == 3
            given += [row for row, valid in zip(rows, batch.valid, strict=True) if valid]
    assert sorted(given) == sorted((r.key, r.image, r.label, {}) for r in train)


def test_meta_comes_along_and_no_label_is_minus_one(annotated):
    test = shardkit.open_dataset(annotated)["test"]
    (batch,) = test.loader(2)
    assert dict(zip(batch.keys, batch.meta, strict=True)) == {r.key: r.meta for r in test}
    assert (batch.labels.tolist(), batch.labels.dtype) == ([-1, -1], np.int64)


@pytest.mark.parametrize("step", range(14))
def test_any_ranks_state_continues_the_same_stream(train, step):
    def loader(rank, **options):
        return train.loader(4, rank=rank, world_size=2, remainder="pad", **options)

    first = loader(0, seed=7, epoch=3, memory=SMALL)
    list(islice(first, step))
    resumed = loader(1)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (resumed.epoch, len(resumed)) == (3, 13 - step)
    assert keys(resumed) == keys(list(loader(1, seed=7, epoch=3, memory=SMALL))[step:])


def test_changing_world_and_batch_size_repeatedly_gives_every_record_once(train):
    state, seen = train.loader(1, memory=SMALL).state_dict(), []
    for world_size, size, steps in ((3, 4, 2), (2, 5, 3), (2, 5, 1), (7, 1, 2), (4, 3, None)):
        states = []
        for rank in range(world_size):
            loader = train.loader(size, rank=rank, world_size=world_size, remainder="pad")
            loader.load_state_dict(state)
            seen += keys(islice(loader, steps))
            states.append(loader.state_dict())
        state = states[-1]
        assert states == [state] * world_size
    assert sorted(seen) == sorted(record.key for record in train)


def test_the_usual_epoch_loop_resumes_from_anywhere(train):
    def run(loader):
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                yield batch.keys, loader.state_dict()
            yield None, loader.state_dict()

    whole = list(run(train.loader(50)))
    assert len({tuple(given) for given, _ in whole if given}) == 6
    for cut, (_, state) in enumerate(whole):
        loader = train.loader(50)
        loader.load_state_dict(state)
        assert [k for k, _ in run(loader) if k] == [k for k, _ in whole[cut + 1 :] if k]


def test_a_loop_gives_the_whole_epoch_after_a_break_or_a_finished_resume(train):
    loader = train.loader(10)
    whole = keys(loader)
    next(iter(loader))
    state = loader.state_dict()
    assert keys(loader) == keys(pickle.loads(pickle.dumps(loader))) == whole
    loader.load_state_dict(state)
    assert (keys(loader), keys(loader)) == (whole[10:], whole)


def test_len_is_that_of_the_next_loop_during_and_after_a_resume(train):
    loader = train.loader(10)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert [len(loader) for _ in loader] == [9] * 9
    assert len(loader) == sum(1 for _ in loader) == 10


@pytest.mark.parametrize("state", [None, "{}", np.zeros(3)])
def test_a_state_that_is_no_dictionary_is_refused(train, state):
    with pytest.raises(shardkit.UsageError, match="not a dictionary"):
        train.loader(2).load_state_dict(state)


def test_any_memory_that_is_accepted_can_be_resumed(train):
    loader = train.loader(10, memory=10**30)
    whole = keys(loader)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert keys(loader) == whole[10:]


def test_state_of_another_dataset_version_or_split_is_refused_by_name(uneven, annotated, train):
    other = shardkit.open_dataset(annotated)
    old = shardkit.open_dataset(uneven, version=1)["train"].loader(2).state_dict()
    with pytest.raises(shardkit.UsageError, match=r"open_dataset\(..., version=1\)"):
        train.loader(2).load_state_dict(old)
    with pytest.raises(shardkit.UsageError, match=f"is of split train of dataset {old['dataset']}"):
        other["train"].loader(2).load_state_dict(old)
    with pytest.raises(shardkit.UsageError, match="is of split test"):
        other["train"].loader(2).load_state_dict(other["test"].loader(2).state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"format": 3},
        {"epoch": "1"},
        {"window_bytes": 0},
        {"history": None},
        {"history": [{"steps": 1}]},
        {"history": [{"world_size": 1, "batch_size": 50, "workers": 1, "steps": 4}]},
        {"history": [{"world_size": 1, "batch_size": 1, "workers": 1, "steps": 1}] * 1001},
    ],
)
def test_a_broken_state_is_refused_and_changes_nothing(train, change):
    loader = train.loader(50)
    state = loader.state_dict()
    with pytest.raises(shardkit.UsageError, match="state"):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"rank": 1}, "both"),
        ({"rank": "", "world_size": 2}, "rank"),
        ({"image_size": np.array([8, 8])}, "image_size"),
        ({"epoch": -1}, "epoch"),
        ({"remainder": "keep"}, "'drop' or 'pad'"),
        ({"memory": "lots"}, "memory"),
        ({"flip": True}, "image_size"),
        ({"device": "cuda"}, "image_size"),
        ({"device": "tpu"}, "device"),
        ({"image_size": (1, 2, 3)}, "image_size"),
        ({"image_size": 8, "crop_area": 2}, "crop_area"),
        ({"image_size": 8, "threads": 0}, "threads"),
        ({"resize": 8}, "resize.*Give image_size"),
        ({"mean": np.zeros(3)}, "mean.*Give image_size"),
        ({"image_size": 8, "resize": 7}, "too small"),
        ({"image_size": 8, "resize": 9, "crop_area": 0.5}, "Give one"),
        ({"image_size": 8, "interpolation": "cubic"}, "'bicubic'"),
        ({"image_size": 8, "mean": [0.5, 0.5]}, "R, G and B"),
        ({"image_size": 8, "mean": [123, 116, 103]}, "Divide yours by 255"),
        ({"image_size": 8, "std": 0}, "std"),
        ({"image_size": 8, "mean": 0.5, "dtype": np.uint8}, "need floats"),
        ({"image_size": 8, "dtype": "int64"}, "dtype"),
        ({"transform": [abs]}, "must be a function"),
        ({"transform": abs, "sample_transform": abs}, "not both"),
        ({"transform": abs, "image_size": 8, "mean": 0.5}, "Leave out mean"),
        ({"on_damage": "ignore"}, "'raise' or 'skip'"),
        ({"virtual_ranks": 4, "rank": 0, "world_size": 3}, "does not divide"),
        ({"virtual_ranks": 8, "rank": 0, "world_size": 2}, "multiple of that, not 2"),
    ],
)
def test_a_wrong_argument_is_named(train, options, message):
    with pytest.raises(shardkit.UsageError, match=message):
        train.loader(**{"batch_size": 2, **options})


def test_numpy_arguments_leave_the_state_json(train):
    loader = train.loader(np.int64(4), seed=np.uint8(1), rank=np.int32(0), world_size=np.int32(2))
    next(iter(loader))
    assert json.loads(json.dumps(loader.state_dict())) == loader.state_dict()


def test_an_epoch_without_a_batch_is_warned_of(train, caplog):
    assert list(train.loader(104)) == []
    assert caplog.record_tuples[-1][1] == logging.WARNING
    assert "fewer than one global batch" in caplog.text


@pytest.mark.parametrize("fault", ["fails its checksum", "is cut short", "is missing"])
def test_damage_names_shard_and_key_and_ends_the_threads(copy, train, fault):
    shard = copy / "train-00001.tfrecord"
    if fault == "is missing":
        shard.unlink()
    elif fault == "is cut short":
        shard.write_bytes(shard.read_bytes()[:-9])
    else:
        flip_bit(shard, -200)
    key, threads = train[18 if fault == "is missing" else 35].key, watch_threads()
    with pytest.raises(shardkit.DamagedDataset, match=f"{shard.name} {fault} at the record {key}"):
        list(shardkit.open_dataset(copy)["train"].loader(103))
    assert threads() == []


@pytest.mark.parametrize("image_size", [None, 8])
def test_threads_end_when_a_loop_is_left_early(train, image_size):
    loader, threads = train.loader(2, memory=SMALL, image_size=image_size), watch_threads()
    for _ in loader:
        assert threads()
        break
    assert threads() == []
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert threads() == []


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """20 MB in 1,000 records."""
    root = tmp_path_factory.mktemp("heavy")
    write_tree(root / "source", {f"a/{n}.jpg": jpeg() + bytes(19_000) for n in range(1000)})
    inline.pack(root / "source", root / "shards", num_shards=4, check="header")
    return root / "shards"


def test_memory_stays_near_the_budget(heavy):
    loader = shardkit.open_dataset(heavy)["train"].loader(5, memory="4MB")
    next(iter(loader))
    tracemalloc.start()
    total = sum(len(image) for batch in loader for image in batch.images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total > 19e6
    assert peak < 5e6


def test_on_cloud_storage_a_rank_reads_its_own_bytes_and_a_resume_only_the_rest(heavy, gcs):
    def loader(path):
        data = shardkit.open_dataset(path, anonymous=True)
        return data["train"].loader(5, rank=1, world_size=4, memory="2MB")

    def fetched():
        sent = sum(request.sent for request in gcs.log if request.name.endswith(".tfrecord"))
        gcs.log.clear()
        return sent

    gcs.make_bucket("bucket", folder=heavy)
    local, remote = loader(heavy), loader("gs://bucket")
    assert [(b.keys, b.images) for b in remote] == [(b.keys, b.images) for b in local]
    share = sum(path.stat().st_size for path in heavy.glob("train-*")) / 4
    assert share * 0.99 < fetched() < share * 1.2
    list(islice(local, 43))
    remote.load_state_dict(local.state_dict())
    assert keys(remote) == keys(list(local)[43:])
    assert fetched() < share / 4


def test_a_window_resumed_with_many_holes_takes_few_requests(heavy, gcs, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_HOLES", 100)
    gcs.make_bucket("bucket", folder=heavy)
    local = shardkit.open_dataset(heavy)["train"].loader(100)
    whole = [(batch.keys, batch.images) for batch in local]
    list(islice(local, 5))
    remote = shardkit.open_dataset("gs://bucket", anonymous=True)["train"].loader(100)
    remote.load_state_dict(local.state_dict())
    assert [(batch.keys, batch.images) for batch in remote] == whole[5:]
    assert sum(request.name.endswith(".tfrecord") for request in gcs.log) < 8


def test_resuming_at_any_step_reads_as_far_ahead_as_a_fresh_loop(train, monkeypatch):
    asked, read = set(), type(train._store).read_excerpts

    def spy(store, ranges, ahead):
        asked.add(ahead)
        return read(store, ranges, ahead=ahead)

    monkeypatch.setattr(type(train._store), "read_excerpts", spy)
    loader = train.loader(4, memory=SMALL)
    for state in [loader.state_dict() for _ in loader]:
        loader.load_state_dict(state)
        list(loader)
    assert asked == {30_000}


def test_a_loop_that_repeats_its_epoch_is_warned_of(train, caplog):
    loader, evaluation = train.loader(50), train.loader(50, shuffle=False)
    for epoch in (0, 0, 1):
        loader.set_epoch(epoch)
        list(loader), list(evaluation)
    assert not caplog.text
    list(loader)
    assert "repeats epoch 1" in caplog.text


def test_virtual_ranks_give_the_same_pixels_on_any_world_size(train):
    def global_batches(world_size):
        options = {"image_size": 8, "crop": "random", "flip": True, "memory": SMALL}
        ranks = [
            train.loader(
                12 // world_size, rank=rank, world_size=world_size, virtual_ranks=6, **options
            )
            for rank in range(world_size)
        ]
        return [np.concatenate([b.images for b in step]) for step in zip(*ranks, strict=True)]

    assert np.shape(global_batches(6)) == (8, 12, 8, 8, 3)
    assert all(np.array_equal(global_batches(size), global_batches(6)) for size in (1, 2, 3))


def test_a_state_of_release_1_0_0_finishes_its_epoch_in_that_releases_order():
    train = shardkit.open_dataset(GOLDEN / "format-1")["train"]
    saved = json.loads((GOLDEN / "loader-state-1.json").read_text())
    loader = train.loader(1)
    loader.load_state_dict(saved["state"])
    assert (keys(loader), loader.state_dict()["format"]) == (saved["rest"], 1)
    loader.set_epoch(loader.epoch + 1)
    assert loader.state_dict()["format"] == 2
