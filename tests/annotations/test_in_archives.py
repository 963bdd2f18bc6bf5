"""Annotations, images and masks need no unpacking."""

import shutil

import pytest

import shardkit
from tests.annotations.drawn import coco, column, with_masks
from tests.support.inline import pack
from tests.support.sources import snapshot


def archived(path, root, folder=".", kind="zip"):
    return shutil.make_archive(path, kind, root, folder)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_coco_as_it_is_downloaded_gives_the_shards_of_its_folders(source, dest, tmp_path, kind):
    file = source / "annotations/instances_train2017.json"
    file.parent.mkdir(parents=True)
    coco(source / "train2017").rename(file)
    pack(file, tmp_path / "plain", image_root=source, resize=32)
    images = archived(tmp_path / "train2017", source, "train2017", kind)
    listed = archived(tmp_path / "annotations_trainval2017", source, "annotations")
    shutil.rmtree(source)
    pack(f"{listed}/annotations/{file.name}", dest, image_root=images, resize=32)
    (dest / "train-00000.tfrecord").unlink()
    assert shardkit.repair(dest).ok
    assert snapshot(dest, "train-*") == snapshot(tmp_path / "plain", "train-*") != {}


def test_an_export_is_read_from_its_one_zip(source, dest, tmp_path):
    coco(source / "valid", name="_annotations.coco.json")
    export = archived(tmp_path / "export", source)
    assert pack(f"{export}/valid/_annotations.coco.json", dest).splits["valid"].records == 6


def test_masks_in_a_zip_are_packed_compared_and_repaired(source, dest, tmp_path):
    masks = with_masks(source)
    (source / "masks/cat/0.png").write_bytes(b"")
    masks["cat/0.jpg"] = b""
    data = archived(tmp_path / "data", source)
    pack(f"{data}/images", dest, attach={"mask": f"{data}/masks"})
    assert column(dest, "mask") == masks
    (dest / "keys/00001.parquet").unlink()
    assert shardkit.repair(dest).ok

    more = with_masks(source, range(8, 12))
    archived(tmp_path / "data", source)  # the members move
    (dest / "train-00000.tfrecord").unlink()
    assert shardkit.repair(dest).ok
    assert pack(f"{data}/images", dest, append=True).packed == 4
    assert column(dest, "mask") == masks | more
    (source / "masks/dog/1.png").write_bytes(masks["dog/1.jpg"][::-1])
    archived(tmp_path / "data", source)
    with pytest.raises(shardkit.ShardkitError, match=r"dog/1\.jpg"):
        pack(f"{data}/images", dest, append=True)


def test_masks_in_a_tar_are_refused(source, dest, tmp_path):
    with_masks(source)
    masks = archived(tmp_path / "masks", source / "masks", kind="tar")
    with pytest.raises(shardkit.UsageError, match="a folder or one zip"):
        pack(source / "images", dest, attach={"mask": masks})
