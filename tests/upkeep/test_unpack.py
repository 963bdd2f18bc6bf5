import os
import sys

import pytest

import shardkit
from shardkit.upkeep.safe_folder import safe_name
from tests.support.inline import pack
from tests.support.sources import class_names, flip_bit, jpeg, snapshot, write_tree


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_files_come_back_as_they_were_and_a_converted_one_says_it_is_a_jpeg(packed, source, out):
    result = shardkit.unpack(packed, out)
    files, expected = snapshot(out), snapshot(source, "**/*.jpg")
    del expected["train/dog/empty.jpg"]
    assert files.pop("train/cat/drawn.png.jpg").startswith(b"\xff\xd8")
    assert files == expected
    assert (result.ok, result.written, result.renamed) == (True, 37, 1)
    again = shardkit.unpack(packed, out)
    assert (again.ok, again.written, again.present) == (True, 0, 37)


def test_keys_and_splits_choose_records(packed, out, command):
    chosen = ["train/cat/0.jpg", "val/dog/1.jpg"]
    assert command("unpack", packed, out, "--key", chosen[0], "--key", chosen[1]).exit_code == 0
    assert list(snapshot(out)) == chosen
    assert shardkit.unpack(packed, out / "v", split="val").written == 6


@pytest.mark.parametrize("options", [{"keys": ["train/cat/0.jpg", "nope"]}, {"split": "nope"}])
def test_an_unknown_key_or_split_writes_nothing(packed, out, options):
    with pytest.raises(shardkit.ShardkitError, match="nope"):
        shardkit.unpack(packed, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("keys", [None, "0.jpg"])
def test_a_key_in_two_splits_gives_two_files(source, dest, out, keys):
    for split in ("train", "val"):
        write_tree(source / split, {"0.jpg": jpeg(split)})
        pack(source / split, dest, split_name=split, append=split == "val")
    assert shardkit.unpack(dest, out, keys=keys).by_split
    assert snapshot(out) == snapshot(source)


def test_nothing_is_written_over_a_file_or_through_a_link(source, dest, out, tmp_path, command):
    write_tree(source, [*class_names(6), "elk/6.jpg"])
    pack(source, dest)
    elsewhere = tmp_path / "elsewhere"
    write_tree(elsewhere, {"kept": b"kept"})
    write_tree(out, {"owl/2.jpg": b"mine", "elk": b"a file", "dog/note": b""})
    (out / "cat").symlink_to(elsewhere)
    (out / "dog/1.jpg").symlink_to(elsewhere / "kept")
    (out / "dog/4.jpg").symlink_to(elsewhere / "absent")
    result = shardkit.unpack(dest, out)
    assert (result.ok, result.written, result.blocked) == (False, 1, 6)
    assert snapshot(elsewhere) == {"kept": b"kept"}
    assert (out / "owl/2.jpg").read_bytes() == b"mine"
    assert command("unpack", dest, out).exit_code == 1


def test_every_name_that_a_bucket_allows_lands_inside_the_folder(gcs, dest, tmp_path):
    names = ["../up.jpg", "a/../../b.jpg", "/root.jpg", "a//b.jpg", "./c.jpg", "猫" * 200 + ".jpg"]
    for name in names:
        gcs.put("bucket", f"in/{name}", jpeg(name))
    pack("gs://bucket/in", dest, labels="none", anonymous=True)
    keys = [record.key for record in shardkit.open_dataset(dest)["train"]]
    assert "a//b.jpg" in keys
    result = shardkit.unpack(dest, tmp_path / "deep/out")
    assert (result.ok, result.renamed) == (True, len(keys))
    assert os.listdir(tmp_path / "deep") == ["out"]
    assert set(snapshot(tmp_path / "deep/out").values()) == set(map(jpeg, keys))


@pytest.mark.parametrize("key", ["..", "../x", "/etc/x", "a/../..", "a\0b", "", "a/", "x" * 999])
def test_no_key_makes_a_path_that_leaves_the_folder(key):
    parts = safe_name(key).split("/")
    assert all(0 < len(part) < 256 and "\0" not in part for part in parts)
    assert not {".", ".."}.intersection(parts)


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS takes only UTF-8 names")
def test_names_that_are_not_utf8_get_their_bytes_back(source, dest, out):
    write_tree(source, {os.fsdecode(b"caf\xe9.jpg"): jpeg(1), "back\\xe9.jpg": jpeg(2)})
    pack(source, dest)
    shardkit.unpack(dest, out)
    assert snapshot(out) == snapshot(source)


def test_a_damaged_record_is_never_written(packed, out):
    flip_bit(packed / "val-00000.tfrecord", 99)
    with pytest.raises(shardkit.DamagedDataset, match="val-00000"):
        shardkit.unpack(packed, out, split="val")
    assert snapshot(out) == {}


def test_a_bucket_unpacks_into_a_bucket(gcs, uploaded):
    gcs.put("bucket", "back/cat/0.jpg", b"mine")
    result = shardkit.unpack(uploaded, "gs://bucket/back", anonymous=True)
    assert (result.written, result.blocked_names) == (11, ["cat/0.jpg"])
    assert gcs.get("bucket", "back/cat/0.jpg") == b"mine"
    assert gcs.get("bucket", "back/dog/1.jpg") == jpeg("dog/1.jpg")


@pytest.mark.parametrize("inside", ["", "index", "train-files"])
def test_no_link_leads_files_into_the_dataset(packed, out, inside):
    out.symlink_to(packed)
    before = snapshot(packed)
    with pytest.raises(shardkit.UsageError, match="dataset"):
        shardkit.unpack(packed, out / inside)
    assert snapshot(packed) == before
