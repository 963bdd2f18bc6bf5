"""Boxes and attachments on Beam, in a bucket, in other readers, and in a stored dataset."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import shardkit
from tests.annotations.drawn import box_of, coco, column, picture, records, with_masks
from tests.beam.alike import assert_alike, files_in
from tests.support.inline import cli, pack
from tests.support.sources import snapshot, write_tree

GOLDEN = Path(__file__).parents[1] / "golden/format-2-attachments"


@pytest.fixture
def masks(source):
    """Also writes images/instances.json, which has boxes for the same images."""
    coco(source / "images")
    masks = {f"{n}.jpg": picture(box_of(n), kind="PNG") + b"\0" for n in range(6)}
    write_tree(source / "masks", {key[0] + ".png": mask for key, mask in masks.items()})
    return masks


@pytest.fixture
def packed(masks, source, dest):
    attach = {"mask": source / "masks"}
    return pack(source / "images/instances.json", dest, attach=attach, num_shards=2)


def test_beam_gives_the_same_dataset(packed, source, tmp_path):
    options = {"attach": {"mask": source / "masks"}, "num_shards": 2, "workers": 1}
    file = source / "images/instances.json"
    assert_alike(shardkit.pack(file, tmp_path / "beam", runner="DirectRunner", **options), packed)


def test_a_bucket_gives_the_same_dataset_and_is_repaired_and_unpacked(packed, source, dest, gcs):
    for name, data in snapshot(source).items():
        gcs.put("bucket", f"in/{name}", data)
    options = {"attach": "mask=gs://bucket/in/masks", "num_shards": 2, "anonymous": True}
    pack("gs://bucket/in/images/instances.json", out := "gs://bucket/out", **options)
    for lost in ("train-00001.tfrecord", "keys/00001.parquet"):
        gcs.put("bucket", f"out/{lost}", b"damaged")
        assert shardkit.repair(out, anonymous=True).ok
    assert snapshot(dest, "train-*").items() < files_in(gcs, "out").items()
    shardkit.unpack(out, "gs://bucket/files", anonymous=True)
    assert files_in(gcs, "files/mask") == snapshot(source / "masks")


def test_the_command_takes_several_attachments(source, dest):
    masks = with_masks(source)
    write_tree(source, {f"depth/{key}.npy": key.encode() for key in masks})
    flags = ["--attach", "mask=masks", "--attach", "depth=depth", "--workers", 2]
    assert (result := cli("pack", "images", dest, *flags, cwd=source)).returncode == 0, (
        result.stderr
    )
    assert {key: r.meta for key, r in records(dest).items()} == {
        key: {"mask": mask, "depth": key.encode()} for key, mask in masks.items()
    }


def test_tensorflow_and_tfds_read_boxes_and_masks(packed, masks, dest):
    expected = {key: (box_of(int(key[0])), mask) for key, mask in masks.items()}
    features = {
        "image/filename": tf.io.FixedLenFeature([], tf.string),
        "meta/mask": tf.io.FixedLenFeature([], tf.string),
        "meta/boxes": tf.io.RaggedFeature(tf.float32),
    }
    stored = tf.data.TFRecordDataset(list(map(str, dest.glob("train-*"))))
    plain = (tf.io.parse_single_example(example, features) for example in stored)
    for examples in (plain, tfds.builder_from_directory(dest).as_dataset(split="train")):
        rows = ([example[name].numpy() for name in features] for example in examples)
        assert {key.decode(): (list(box), mask) for key, mask, box in rows} == expected
    train = shardkit.open_dataset(dest)["train"]
    for split in (train, train.updated({"key": ["0.jpg"], "checked": [True]})):
        (batch,) = split.to_tf_dataset(6, as_dict=True)
        meta = batch["meta"]
        rows = zip(
            batch["keys"].numpy(), meta["boxes"].to_list(), meta["mask"].numpy(), strict=True
        )
        assert {key.decode(): (box, mask) for key, box, mask in rows} == expected


def test_a_sample_transform_gets_each_images_own_mask(packed, masks, dest):
    def both(image, record):
        return record.key, record.meta["mask"]

    (batch,) = shardkit.open_dataset(dest)["train"].loader(6, image_size=8, sample_transform=both)
    assert dict(zip(*batch.images, strict=True)) == masks


def test_the_golden_dataset_with_attachments_opens_and_grows(masks, source, dest, tmp_path):
    shutil.copytree(GOLDEN, dest)
    found = {
        key: r.meta | {"mask": hashlib.sha256(r.meta["mask"]).hexdigest()}
        for key, r in records(dest).items()
    }
    assert found == json.loads(GOLDEN.with_suffix(".json").read_text())
    assert shardkit.verify(dest).ok
    pack(dest, tmp_path / "repacked")
    assert snapshot(tmp_path / "repacked", "train-*") == snapshot(GOLDEN, "train-*")
    pack(source / "images/instances.json", dest, attach={"mask": source / "masks"}, append=True)
    assert column(dest, "mask") == masks | column(GOLDEN, "mask")
