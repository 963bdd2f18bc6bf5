"""--attach: each record has its own side file, byte for byte, whatever is done to the dataset."""

import json
import os
import shutil

import pyarrow.compute as pc
import pytest

import shardkit
from shardkit import DamagedDataset, ShardkitError, StorageError, TooManySkipped, UsageError
from shardkit.stages.write import write_shard, write_tasks
from tests.annotations.drawn import column, picture, records, white, with_masks
from tests.support.inline import pack, planned, skipped
from tests.support.sources import flip_bit, jpeg, snapshot, write_tree

BOX = [12, 8, 36, 20]


@pytest.fixture
def masks(source):
    return with_masks(source)


@pytest.fixture
def attach(source, dest):
    def run(dest=dest, how=pack, **options):
        return how(source / "images", dest, **{"attach": {"mask": source / "masks"}} | options)

    return run


def test_the_bytes_are_the_files_and_the_dataset_is_format_2(masks, attach, source, dest):
    write_tree(source, {"masks/cat/spare.png": b"x", "masks/cat/0.png": b""})
    summary = attach(num_shards=2)
    assert column(dest, "mask") == masks | {"cat/0.jpg": b""}
    assert (summary.classes, summary.ignored) == (["cat", "dog"], {"mask without an image": 1})
    manifest = json.loads((dest / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["meta"]) == (2, {"mask": "bytes"})
    assert shardkit.verify(dest).ok


def test_attachments_count_in_the_balance(source, dest, attach):
    write_tree(source / "images", {f"a/{n}.jpg": jpeg(n) for n in range(60)})
    write_tree(source / "masks", {f"a/{n}.npy": bytes(1000 * n) for n in range(60)})
    assert attach(num_shards=3).splits["train"].byte_spread < 0.02


@pytest.mark.parametrize(
    ("images", "side_files", "location"),
    [
        (["i/a/1.jpg", "i/a/1.jpeg"], ["m/a/1.jpg.png", "m/a/1.jpeg.png"], "m"),
        (["i/a/1.jpg", "i/b/2.jpg"], ["m/1.txt", "m/2.txt"], "m"),
        (["i/a/1.jpg", "i/a/11.jpg"], ["m/a/1_mask.gif", "m/a/11_mask.gif"], "m/*_mask.gif"),
        (["i/a/1.jpg", "i/a/2.jpg"], ["i/a/1_m.png", "i/a/2_m.png"], "i/*_m.png"),
        (["i/a/1.jpg", "i/a/2.jpg"], ["i/a/1.xml", "i/a/2.xml"], "i"),
        (["i/a/1.jpg", "i/a/2.jpg"], ["i/masks/1.png", "i/masks/2.png"], "i/masks"),
        (["i/a/e\u0301.jpg", "i/a/1.2.jpg"], ["m/a/\u00e9.png", "m/a/1.2.png"], "m"),
    ],
)
def test_usual_layouts_are_matched(source, dest, images, side_files, location):
    write_tree(source, images)
    write_tree(source, {name: name.encode() for name in side_files})
    summary = pack(source / "i", dest, attach=f"mask={source}/{location}")
    expected = {i[2:]: side.encode() for i, side in zip(images, side_files, strict=True)}
    assert column(dest, "mask") == expected
    assert "masks" not in summary.classes


@pytest.mark.parametrize(
    ("images", "side_files", "message"),
    [
        (["a/1.jpg"], ["a/1.png", "a/1.txt"], "could be any of"),
        (["a/1.png"], ["a/1.png", "a/1.png.bak"], "could be any of"),
        (["a/1.jpg", "b/1.jpg"], ["1.png"], "could belong to"),
        (["a/1.jpg", "a/1.jpeg"], ["a/1.png"], "could belong to"),
        (["a/1.jpg"], ["a/1_mask.png"], "give a pattern"),
        (["a/1.jpg"], [], "--attach folder"),
    ],
)
def test_a_match_is_never_guessed(source, attach, images, side_files, message):
    write_tree(source / "images", images)
    write_tree(source / "masks", side_files)
    with pytest.raises(ShardkitError, match=message):
        attach()


def test_a_missing_side_file_stops_the_pack_until_told_what_to_do(masks, attach, source, tmp_path):
    (source / "masks/cat/2.png").unlink()
    with pytest.raises(TooManySkipped, match="--attach-optional"):
        attach(tmp_path / "a")
    attach(tmp_path / "a", attach_optional=True)
    assert column(tmp_path / "a", "mask") == masks | {"cat/2.jpg": None}
    attach(tmp_path / "b", max_skipped=1)
    assert skipped(tmp_path / "b") == {"cat/2.jpg": "no_attachment"}
    write_tree(source, {"masks/cat/2.png": masks["cat/2.jpg"]})
    assert attach(tmp_path / "b", append=True).packed == 1
    assert column(tmp_path / "b", "mask") == masks


def test_a_resize_is_refused_also_in_a_repack_and_an_append(masks, attach, dest, source, tmp_path):
    with pytest.raises(UsageError, match="byte for byte"):
        attach(resize=32)
    attach()
    with pytest.raises(UsageError, match="byte for byte"):
        pack(dest, tmp_path / "small", resize=32)
    pack(dest, tmp_path / "small", resize=32, meta_columns="none")
    with pytest.raises(UsageError, match="were resized or turned"):
        pack(tmp_path / "small", tmp_path / "again", attach={"mask": source / "masks"})
    with_masks(source, [9])
    with pytest.raises(UsageError, match="byte for byte"):
        attach(tmp_path / "small", append=True)


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_a_turn_that_a_mask_cannot_follow_is_refused(source, attach, tmp_path, orientation):
    write_tree(source, {"images/a/0.jpg": picture(BOX, orientation=orientation)})
    for name, drawn, way in [
        ("upright", 1, {"drawn_upright": True}),
        ("stored", orientation, {"orientation": "keep"}),
    ]:
        write_tree(source, {"masks/a/0.png": picture(BOX, orientation=drawn, kind="PNG")})
        if name == "stored" or orientation < 5:
            with pytest.raises(ShardkitError, match="--orientation keep"):
                attach(tmp_path / name)
        else:
            way = {}  # the mask's size shows which way is up
        attach(tmp_path / name, restart=True, **way)
        (record,) = records(tmp_path / name).values()
        assert white(record.image) == white(record.meta["mask"])


def test_a_resume_waits_for_the_folder_and_takes_no_changed_file(masks, attach, source, dest):
    first, second = write_tasks(attach(how=planned, num_shards=2))
    write_shard(first)
    (source / "masks").rename(source / "away")
    with pytest.raises(StorageError, match="--attach"):
        write_shard(second)
    (source / "away").rename(source / "masks")
    write_tree(source / "masks", dict.fromkeys(snapshot(source / "masks"), b"changed"))
    attach(num_shards=2)
    assert list(skipped(dest).values()) == ["changed"] * 4
    assert column(dest, "mask").items() < masks.items()


def test_an_append_compares_side_files_by_content(masks, attach, source, dest, tmp_path):
    attach()
    os.utime(source / "masks/cat/0.png", (5, 5))
    assert pack(source / "images", dest).status == "up_to_date"
    masks |= with_masks(source, [8, 9])
    assert pack(source / "images", dest, append=True).packed == 2
    assert column(dest, "mask") == masks
    write_tree(tmp_path / "other", ["cat/new.jpg"])
    with pytest.raises(UsageError, match="--attach mask=FOLDER"):
        pack(tmp_path / "other", dest, append=True)
    flip_bit(source / "masks/dog/1.png", 50)
    with pytest.raises(ShardkitError, match=r"dog/1\.jpg"):
        pack(source / "images", dest, append=True)


def test_repair_takes_side_files_from_where_they_have_moved(masks, attach, source, dest, tmp_path):
    attach(num_shards=2)
    before = snapshot(dest, "train-*")
    (dest / "train-00001.tfrecord").unlink()
    shutil.copytree(source, moved := tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(source)
    shutil.copytree(moved, wrong := tmp_path / "wrong")
    for path in wrong.glob("masks/*/*"):
        flip_bit(path, 50)
    assert not shardkit.repair(dest, source=wrong / "images").ok
    assert shardkit.repair(dest, source=moved / "images").ok
    assert snapshot(dest, "train-*") == before


@pytest.mark.parametrize("state", ["same", "changed", "gone"])
def test_a_key_table_is_rebuilt_without_vouching_for_changed_files(
    masks, attach, source, dest, state
):
    attach()
    before = snapshot(dest, "keys/*")
    flip_bit(dest / "keys/00001.parquet", 40)
    if state == "changed":
        flip_bit(source / "masks/dog/1.png", 50)
    elif state == "gone":
        (source / "masks").rename(source / "away")
    assert shardkit.repair(dest).ok and shardkit.verify(dest).ok
    assert (snapshot(dest, "keys/*") == before) == (state == "same")
    if state == "changed":
        with pytest.raises(ShardkitError, match=r"dog/1\.jpg"):
            attach(append=True)
    elif state == "gone":
        (source / "away").rename(source / "masks")
        assert attach(append=True).status == "up_to_date"


def test_views_and_their_packs_carry_attachments(masks, attach, source, dest, tmp_path):
    attach(num_shards=3)
    write_tree(source, ["bare/cat/b.jpg"])
    pack(source / "bare", tmp_path / "bare")
    shutil.rmtree(source)
    train, bare = (shardkit.open_dataset(path)["train"] for path in (dest, tmp_path / "bare"))
    assert train.table()["mask"].to_pylist() == [len(record.meta["mask"]) for record in train]
    changed = train.updated(train.table()).updated({"key": ["cat/0.jpg"], "label": ["dog"]})
    view = shardkit.mix([changed.select(classes=["dog"]), bare])
    assert len(view.select(pc.field("mask") > 0)) == 5
    expected = {k: m for k, m in masks.items() if k[0] == "d" or "0" in k} | {"cat/b.jpg": None}
    batches = list(view.loader(2))
    read = [pair for batch in batches for pair in zip(batch.keys, batch.meta, strict=True)]
    assert {key: meta.get("mask") for key, meta in read} == expected
    pack(view, new := tmp_path / "new", num_shards=2)
    assert column(new, "mask") == expected
    assert pack(view, new).status == "up_to_date"
    (new / "train-00000.tfrecord").unlink()
    assert shardkit.repair(new).ok and column(new, "mask") == expected
    with pytest.raises(UsageError, match="is an attachment"):
        train.updated({"key": ["cat/0.jpg"], "mask": ["other.png"]})


def test_a_repack_copies_no_damaged_attachment(masks, attach, dest, tmp_path):
    attach()
    shard = dest / "train-00000.tfrecord"
    flip_bit(shard, shard.read_bytes().index(masks["cat/2.jpg"]) + 50)
    with pytest.raises(DamagedDataset, match=r"cat/2\.jpg"):
        pack(dest, tmp_path / "new")


def test_unpack_gives_the_folders_back_also_from_a_repack(masks, attach, source, dest, tmp_path):
    write_tree(source, {"labels/cat/0.txt": b"0 0.5 0.5 1 1\n"})
    folders = {"mask": source / "masks", "yolo": source / "labels"}
    attach(tmp_path / "first", attach=folders, attach_optional=True)
    pack(tmp_path / "first", dest, num_shards=3)
    result = shardkit.unpack(dest, out := tmp_path / "out", list_file=tmp_path / "list.jsonl")
    assert (result.written, result.folders) == (17, ["images", "mask", "yolo"])
    for name, folder in (folders | {"images": source / "images"}).items():
        assert snapshot(out / name) == snapshot(folder)
    pack(result.list_file, tmp_path / "again", **result.pack_options)
    assert records(tmp_path / "again") == records(dest)
    shardkit.unpack(dest, tmp_path / "one", keys="dog/3.jpg")
    assert list(snapshot(tmp_path / "one")) == ["images/dog/3.jpg", "mask/dog/3.png"]


def test_a_record_over_the_limit_is_left_out_unread(masks, attach, source, dest):
    write_tree(source, {"masks/cat/0.png": bytes(20_000)})
    attach(max_image_bytes="20KB")
    assert skipped(dest) == {"cat/0.jpg": "too_large"}
