"""Containers as other programs write them: TensorFlow, GNU tar, and files past 4 and 8 GB."""

import subprocess
import tarfile
import zipfile

import pytest
import tensorflow as tf

import shardkit
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_tensorflow_s_own_examples(compression, tmp_path, dest):
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), compression) as writer:
        for n in range(3):
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(jpeg(n))
            features["image/class/label"].int64_list.value.append(n)
            features["words"].bytes_list.value.extend(["é".encode(), b'"a", b'])
            features["numbers"].int64_list.value.extend([-5, 2**62])
            features["score"].float_list.value.append(n / 4)
            features["nothing"].float_list.SetInParent()
            writer.write(example.SerializeToString())
    inline.pack(tmp_path / "a.tfrecord", dest)
    meta = {"words": ["é", '"a", b'], "numbers": [-5, 2**62]}
    assert {r.image: (r.label, r.meta) for r in shardkit.open_dataset(dest)["train"]} == {
        jpeg(n): (n, meta | {"score": n / 4}) for n in range(3)
    }


@pytest.mark.parametrize("layout", ["gnu", "pax", "ustar"])
def test_the_tar_program_s_layouts_with_long_names_and_links(layout, source, dest, tmp_path):
    write_tree(source, [*class_names(6), f"{'c' * 90}/{'d' * 90}.jpg"])
    (source / "cat/hard.jpg").hardlink_to(source / "dog/1.jpg")
    (source / "cat/soft.jpg").symlink_to("../owl/2.jpg")
    subprocess.run(["tar", f"--format={layout}", "-czf", "../a.tgz", "."], cwd=source, check=True)
    inline.pack(source, tmp_path / "folder")
    assert inline.pack(tmp_path / "a.tgz", dest).packed == 9
    assert snapshot(dest, "*.tfrecord") == snapshot(tmp_path / "folder", "*.tfrecord")


@pytest.mark.parametrize("layout", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_image_after_a_member_of_9_gb(layout, tmp_path, dest):
    with (tmp_path / "a.tar").open("wb") as file:
        video, image = tarfile.TarInfo("video.mp4"), tarfile.TarInfo("1.jpg")
        video.size, image.size = 9 << 30, len(jpeg())
        file.seek(file.write(video.tobuf(layout)) + video.size)  # a hole, which takes no space
        file.write(image.tobuf(layout) + jpeg() + bytes(1024 + -image.size % 512))
    assert inline.pack(tmp_path / "a.tar", dest).ignored == {".mp4": 1}
    assert shardkit.open_dataset(dest)["train"][0].image == jpeg()


def test_an_image_5_gb_into_a_zip(tmp_path, dest):
    with (tmp_path / "a.zip").open("wb") as file:
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("1.jpg", jpeg())
    inline.pack(tmp_path / "a.zip", dest)
    assert shardkit.open_dataset(dest)["train"][0].image == jpeg()
