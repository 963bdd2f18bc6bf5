import io
import json
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import shardkit
from shardkit.loading import tf_dataset, tf_decoding, tf_reading
from shardkit.loading.crops import Crop
from shardkit.loading.hashing import derive
from shardkit.loading.options import Options
from tests.reading.apart import call
from tests.reading.pictures import FILES, centre, distance
from tests.support import inline
from tests.support.sources import flip_bit, write_tree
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


def keys_of(dataset):
    return [[key.decode() for key in batch["keys"].numpy()] for batch in dataset]


@pytest.fixture(params=["local", "large records", "cloud"])
def opened(request, monkeypatch):
    """Open a split for each way of reading and shuffling."""
    if request.param == "large records":
        monkeypatch.setattr(tf_reading, "_LARGE_RECORD_BYTES", 0)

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


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_the_first_pass_is_the_loaders_epoch_and_each_pass_has_its_crops(train, remainder):
    options = {"rank": 1, "world_size": 2, "seed": 7, "memory": "40KB", "remainder": remainder}
    pixels = {"image_size": 8, "crop": "random", "flip": True}
    dataset = train.to_tf_dataset(4, epoch=3, as_dict=True, **options, **pixels)
    loader = train.loader(4, epoch=3, **options, **pixels)
    for given, wanted in zip(dataset.as_numpy_iterator(), loader, strict=True):
        assert [key.decode() for key in given["keys"]] == wanted.keys
        for name in ("labels", "valid", "crop_boxes", "flipped"):
            assert given[name].tolist() == getattr(wanted, name).tolist()
    (whole,) = train.loader(103, seed=7, epoch=4, **pixels)  # one rank, and another batch size
    boxes = dict(zip(whole.keys, whole.crop_boxes.tolist(), strict=True))
    for given in dataset.as_numpy_iterator():
        assert given["crop_boxes"].tolist() == [boxes[key.decode()] for key in given["keys"]]


def test_later_passes_keep_the_share_and_each_windows_commits_and_mix_anew(train, monkeypatch):
    monkeypatch.setattr(tf_dataset, "_COUNTED_PASSES", 2)  # and the third pass is past them
    options = {"rank": 0, "world_size": 2, "remainder": "pad", "memory": 1}  # a window is a batch
    dataset = train.to_tf_dataset(8, as_dict=True, **options)
    passes = [keys_of(dataset) for _ in range(3)]
    appended = [[sum(key.startswith("ant/") for key in keys) for keys in one[:5]] for one in passes]
    assert appended[0] == appended[1] == appended[2] and sum(appended[0]) >= 4
    assert len({frozenset(key for keys in one for key in keys) for one in passes}) == 1
    assert len({frozenset(map(frozenset, one[:5])) for one in passes}) == 3


def test_padding_from_another_ranks_share_never_becomes_valid(train):
    dataset = train.to_tf_dataset(1, rank=0, world_size=51, remainder="pad", as_dict=True)
    assert len({frozenset(row[0] for row in rows(dataset)) for _ in range(8)}) == 1


def test_a_remainder_that_fills_a_ranks_batch_is_not_always_the_one_dropped(train):
    dataset = train.to_tf_dataset(1, rank=50, world_size=51, as_dict=True)
    assert len({row[0] for _ in range(8) for row in rows(dataset)}) == 3


def test_fed_by_the_loader_passes_are_its_epochs(train):
    options = {"rank": 1, "world_size": 2, "image_size": 8, "crop": "random", "mean": 0.5}
    dataset = train.to_tf_dataset(20, epoch=2, native=False, **options)
    for epoch in (2, 3):
        loader = train.loader(20, epoch=epoch, **options)
        for (images, labels), wanted in zip(dataset, loader, strict=True):
            assert np.array_equal(images, wanted.images) and np.array_equal(labels, wanted.labels)


def test_virtual_ranks_give_the_same_global_batches_on_every_pass(train):
    def passes(size, **place):
        dataset = train.to_tf_dataset(size, virtual_ranks=4, as_dict=True, **place)
        return keys_of(dataset) + keys_of(dataset)

    halves = (passes(8, rank=rank, world_size=2) for rank in range(2))
    assert [one + other for one, other in zip(*halves, strict=True)] == passes(16)


def test_ranks_are_detected_as_in_the_loader(train, monkeypatch):
    tasks = {"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(tasks))
    wanted = [batch.keys for batch in train.loader(10, rank=1, world_size=2)]
    assert keys_of(train.to_tf_dataset(10, as_dict=True)) == wanted


@pytest.mark.parametrize("native", [True, False])
def test_several_labels_a_record_come_as_rows_of_ones(tmp_path, native):
    write_tree(tmp_path / "source", ["0.jpg", "1.jpg"])
    (tmp_path / "source/rows.csv").write_text("file,label\n0.jpg,ant|cow\n1.jpg,bee\n")
    inline.pack(tmp_path / "source/rows.csv", tmp_path / "shards", multi_label=True)
    split = shardkit.open_dataset(tmp_path / "shards")["train"]
    (batch,) = split.to_tf_dataset(2, as_dict=True, native=native)
    ((_, labels),) = split.to_tf_dataset(2, native=native)
    wanted = [{b"0.jpg": [1, 0, 1], b"1.jpg": [0, 1, 0]}[key] for key in batch["keys"].numpy()]
    assert labels.dtype == batch["multi_hot"].dtype == tf.float32
    assert labels.numpy().tolist() == batch["multi_hot"].numpy().tolist() == wanted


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


def test_the_python_in_the_manual_runs(uneven, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tensorflow.md").read_text()
    monkeypatch.chdir(uneven.parent)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["evaluation"].cardinality() == 26


def test_a_weighted_subset_gives_the_loaders_epochs(train):
    subset = train.select(np.arange(0, 103, 5))
    dataset = subset.to_tf_dataset(4, weights="balanced", as_dict=True)
    for epoch in range(2):
        loader = subset.loader(4, weights="balanced", epoch=epoch)
        assert keys_of(dataset) == [batch.keys for batch in loader]


def test_a_rank_without_records_still_steps(opened, annotated):
    split = opened(annotated)
    assert list(split.to_tf_dataset(2, rank=0, world_size=3)) == []
    ((_, _, weights),) = split.to_tf_dataset(2, rank=0, world_size=3, remainder="pad")
    assert weights.numpy().tolist() == [0, 0]


@pytest.mark.parametrize("native", [True, False])
def test_meta_columns_are_typed_and_null_has_a_stand_in(annotated, native):
    split = shardkit.open_dataset(annotated)["test"]
    (batch,) = split.to_tf_dataset(2, image_size=8, as_dict=True, native=native)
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


@pytest.mark.parametrize(
    "options",
    [{}, {"crop": "random", "flip": True}, {"resize": 49}, {"resize": (50, 61), "crop": "random"}],
)
def test_boxes_in_a_graph_are_the_loaders_to_the_bit(options):
    crop = Crop.of(Options(1, image_size=(24, 40), **options))
    numbers, (widths, heights) = np.arange(90_000) * 30_011, np.mgrid[1:301, 1:301].reshape(2, -1)
    keys = tf_decoding.crop_keys(5, range(2, 3))[0]
    columns = tf.data.Dataset.from_tensors((numbers, widths, heights))
    given = columns.map(lambda *three: tf_decoding.boxes_of(crop, *three, keys))
    wanted = crop.boxes_of(numbers, widths, heights, derive(5, 2, "crop"))
    assert all(map(np.array_equal, given.get_single_element(), wanted))


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    """Pictures so rough that half a pixel, or another filter, shows."""
    root, files = tmp_path_factory.mktemp("textures"), {}
    for width, height in [(97, 64), (50, 131), (25, 19), (330, 290)]:
        noise = np.random.default_rng(width).integers(0, 256, (height // 3, width // 3, 3), "uint8")
        Image.fromarray(noise).resize((width, height)).save(file := io.BytesIO(), "JPEG")
        files[f"a/{width}.jpg"] = file.getvalue()
    write_tree(root / "source", files)
    inline.pack(root / "source", root / "shards")
    return shardkit.open_dataset(root / "shards")["train"]


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_resize_is_torchvisions_resize_and_centre_crop(textures, name):
    dataset = textures.to_tf_dataset(4, image_size=32, resize=37, interpolation=name, as_dict=True)
    for key, given, _ in rows(dataset):
        # What torchvision does with a PIL image, without importing torch beside TensorFlow.
        image = Image.open(io.BytesIO(textures.get(key).image))
        size = [int(37 * side / min(image.size)) for side in image.size]
        left, top = (round((side - 32) / 2) for side in size)
        resized = np.asarray(image.resize(size, Image.Resampling[name.upper()]))
        assert distance(given, resized[top : top + 32, left : left + 32]) < 0.5


def test_random_crops_have_the_loaders_pixels_in_the_form_asked_for(textures):
    options = {"image_size": (24, 32), "crop": "random", "flip": True, "channels_first": True}
    options |= {"dtype": tf.float16, "mean": (0.1, 0.5, 0.9), "std": (0.5, 1, 2)}
    dataset = textures.to_tf_dataset(4, **options)
    assert dataset.element_spec[0] == tf.TensorSpec([4, 3, 24, 32], tf.float16)
    for epoch in range(3):
        ((images, _),), (batch,) = dataset, textures.loader(4, epoch=epoch, **options)
        for wanted in batch.images:  # later passes have another order
            assert min(distance(image, wanted) for image in images) < 2 / 255


def test_a_filter_that_tensorflow_lacks_is_refused_with_a_way_on(textures):
    with pytest.raises(shardkit.UsageError, match=r"hamming filter.*native=False"):
        textures.to_tf_dataset(4, image_size=8, interpolation="hamming")
    assert len(list(textures.to_tf_dataset(4, image_size=8, interpolation="hamming", native=False)))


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
