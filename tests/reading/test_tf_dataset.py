import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import shardkit
from shardkit.loading import tf_dataset
from tests.reading.apart import call
from tests.reading.pictures import FILES, centre, distance
from tests.support.sources import flip_bit
from tests.support.threads import watch_threads


def rows(dataset):
    return [
        (key.decode(), image, label)
        for batch in dataset.as_numpy_iterator()
        for key, image, label, valid in zip(
            batch["keys"], batch["images"], batch["labels"], batch["valid"], strict=True
        )
        if valid
    ]


@pytest.fixture(params=["local", "large records", "cloud"])
def opened(request, monkeypatch):
    """Open a split for each way of reading and shuffling."""
    if request.param == "large records":
        monkeypatch.setattr(tf_dataset, "_LARGE_RECORD_BYTES", 0)

    def open_split(path):
        if request.param == "cloud":
            request.getfixturevalue("gcs").make_bucket("bucket", folder=path)
            path = "gs://bucket"
        return shardkit.open_dataset(path, anonymous=True)["train"]

    return open_split


def test_padded_ranks_step_alike_and_give_every_record_intact(opened, uneven, train):
    split, given, size = opened(uneven), [], 17  # two ranks end on nothing but padding
    for rank in range(3):
        dataset = split.to_tf_dataset(
            size, rank=rank, world_size=3, remainder="pad", memory="100KB", as_dict=True
        )
        assert dataset.cardinality() == -(-103 // (3 * size))
        assert dataset.element_spec["images"].shape == [size]
        given += rows(dataset)
    assert sorted(given) == sorted((r.key, r.image, r.label) for r in train)


def test_each_pass_has_another_order_and_drops_other_records(opened, uneven):
    split = opened(uneven)
    dataset = split.to_tf_dataset(10, as_dict=True)
    passes = [[row[0] for row in rows(dataset)] for _ in range(3)]
    assert [len(set(keys)) for keys in passes] == [100] * 3
    assert len({frozenset(keys) for keys in passes}) == 3
    assert [row[0] for row in rows(split.to_tf_dataset(10, as_dict=True))] == passes[0]


def test_without_shuffling_the_order_is_the_stored_one(train):
    dataset = train.to_tf_dataset(10, shuffle=False, remainder="pad", memory="60KB")
    images, labels, weights = map(np.concatenate, zip(*dataset.as_numpy_iterator(), strict=True))
    assert list(zip(images, labels, strict=True))[:103] == [(r.image, r.label) for r in train]
    assert weights.tolist() == [1.0] * 103 + [0.0] * 7


def test_the_manuals_recipe_for_replicas_loses_no_record(uneven, train):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # Eleven batches of 10 would not go round two replicas.
        keys = pool.submit(call, "in_replicas", "evaluated_keys", uneven, 20).result()
    assert sorted(keys) == sorted(record.key for record in train)


def test_a_rank_without_records_still_steps(opened, annotated):
    split = opened(annotated)
    assert list(split.to_tf_dataset(2, rank=0, world_size=3)) == []
    ((_, _, weights),) = split.to_tf_dataset(2, rank=0, world_size=3, remainder="pad")
    assert weights.numpy().tolist() == [0, 0]


def test_meta_columns_are_typed_and_null_has_a_stand_in(annotated):
    (batch,) = shardkit.open_dataset(annotated)["test"].to_tf_dataset(2, image_size=8, as_dict=True)
    order = np.argsort(batch["keys"].numpy())
    meta = {name: tf.gather(column, order) for name, column in batch["meta"].items()}
    assert batch["labels"].numpy().tolist() == [-1, -1]
    assert meta["city"].numpy().tolist() == ["Åre".encode(), b""]
    assert meta["age"].numpy().tolist() == [-7, -(2**63)]
    assert meta["ok"].numpy().tolist() == [True, False]
    assert meta["score"][0] == 0.5 and math.isnan(meta["score"][1])
    assert (meta["box"].to_list(), meta["tags"].to_list()) == ([[1, 0], []], [[b"a", b"b"], []])


def test_on_local_disk_the_graph_holds_no_python(train):
    variant = tf.data.experimental.to_variant(train.to_tf_dataset(4, image_size=8))
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    assert b"PyFunc" not in graph.numpy()
    rebuilt = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    spec = tf.TensorSpec([4, 8, 8, 3], tf.uint8), tf.TensorSpec([4], tf.int64)
    assert len(list(tf.data.experimental.from_variant(rebuilt, spec))) == 25


def test_a_centre_crop_is_pillows(pictures):
    split = shardkit.open_dataset(pictures)["train"]
    given = rows(split.to_tf_dataset(5, image_size=(24, 32), as_dict=True))
    assert sorted(key for key, _, _ in given) == sorted(FILES)
    assert max(distance(image, centre(key, 24, 32)) for key, image, _ in given) < 3


def test_random_crops_and_flips_differ_from_pass_to_pass(pictures):
    split = shardkit.open_dataset(pictures)["train"]
    dataset = split.to_tf_dataset(5, image_size=16, crop="random", flip=True, as_dict=True)
    wide = [image for _ in range(12) for key, image, _ in rows(dataset) if key == "a/wide.jpg"]
    assert len({image.tobytes() for image in wide}) == 12
    assert {bool(image[8, 0, 0] > image[8, -1, 0]) for image in wide} == {False, True}


@pytest.mark.parametrize("fault", ["flipped", "cut", "missing"])
def test_damage_stops_the_pipeline_and_names_shard_and_record(opened, copy, train, fault):
    shard = copy / "train-00001.tfrecord"
    if fault == "flipped":
        flip_bit(shard, -200)
    elif fault == "cut":  # between two records, which TensorFlow takes for the end
        last = (copy / "index/train-00001.idx").read_text().split()[-2]
        shard.write_bytes(shard.read_bytes()[: int(last)])
    else:
        shard.unlink()
    split, lost = opened(copy), range(18, 36) if fault == "missing" else [35]
    record = "|".join(train[n].key if split._store.remote else rf"train\[{n}\]" for n in lost)
    with pytest.raises(
        tf.errors.OpError, match=f"{shard.name}.*at the record ({record}). Run `shardkit"
    ):
        list(split.to_tf_dataset(10))


def test_on_cloud_storage_threads_end_when_a_loop_is_left_early(uneven, gcs):
    gcs.make_bucket("bucket", folder=uneven)
    split = shardkit.open_dataset("gs://bucket", anonymous=True)["train"]
    threads = watch_threads()
    for _ in split.to_tf_dataset(1, memory="10KB"):
        break
    # TensorFlow closes our generator from a thread of its own, which does not wait for ours.
    assert threads(patience=30) == []
