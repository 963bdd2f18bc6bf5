import json
import os
import pickle
import shutil
import subprocess
import sys

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.format import index, keys
from shardkit.format.manifest import Manifest, seal
from shardkit.reading import shards
from tests.support import inline
from tests.support.sources import class_names, flip_bit, write_tree


@pytest.fixture
def files(source, dest, monkeypatch):
    monkeypatch.setattr(keys, "ROWS_PER_GROUP", 4)
    files = write_tree(source, class_names(30))
    inline.pack(source, dest, num_shards=6)
    return files


def edit_manifest(dest, change):
    document = json.loads((dest / "manifest.json").read_text())
    del document["checksum"]
    change(document)
    (dest / "manifest.json").write_bytes(seal(document))


def test_iteration_position_and_key_agree(dest, files, tmp_path):
    shutil.move(dest, tmp_path / "moved")
    train = pickle.loads(pickle.dumps(shardkit.open_dataset(tmp_path / "moved")["train"]))
    records = list(train)
    assert {record.key: record.image for record in records} == files
    assert records == [train[n] for n in range(len(train))] == [train.get(r.key) for r in records]
    assert (train[-1], records[0].height, records[0].meta) == (records[-1], 16, {})
    assert [train.get(key) for key in ("", "cat/1.jpg", "zebra")] == [None] * 3
    with pytest.raises(IndexError):
        train[30]


def test_an_unknown_split_or_version_says_what_there_is(dest, files):
    with pytest.raises(KeyError, match="It has: train"):
        shardkit.open_dataset(dest)["val"]
    with pytest.raises(shardkit.UsageError, match="the last is 1"):
        shardkit.open_dataset(dest, version=2)


def test_opening_and_info_need_only_the_manifest_and_no_heavy_library(dest, files, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(dest / "manifest.json", tmp_path / "bare")
    code = (
        "import shardkit, sys; shardkit.info(sys.argv[1])\n"
        "train = shardkit.open_dataset(sys.argv[1])['train']\n"
        "print(len(train), {'numpy', 'pyarrow'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "bare"], text=True)
    assert output == "30 set()\n"


def test_random_access_keeps_few_files_open(dest, files, monkeypatch):
    monkeypatch.setattr(shards, "OPEN_FILES", 2)
    train = shardkit.open_dataset(dest)["train"]
    train[0]
    before = len(os.listdir("/dev/fd"))
    assert len({train[n].key for n in range(30)}) == 30
    assert len(os.listdir("/dev/fd")) <= before + 1


def test_a_flipped_bit_anywhere_in_a_record_names_shard_and_key(dest, files):
    row = pq.read_table(dest / "index/train-00000.parquet").to_pylist()[1]
    start, end = row["offset"], row["offset"] + row["length"]
    train = shardkit.open_dataset(dest)["train"]
    for offset in [*range(start, start + 50), start + 400, *range(end - 200, end, 3), end - 1]:
        flip_bit(dest / "train-00000.tfrecord", offset)
        for read in (lambda: train[1], lambda: list(train)):
            with pytest.raises(
                shardkit.DamagedDataset, match=f"train-00000.tfrecord.*{row['key']}"
            ):
                read()
        flip_bit(dest / "train-00000.tfrecord", offset)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-00002.tfrecord", os.unlink, r"train-00002.tfrecord is missing at the record \w"),
        ("train-00002.tfrecord", lambda p: os.truncate(p, 2000), r"00002.tfrecord is cut short at"),
        ("index/train-00002.parquet", os.unlink, "index of train-00002.tfrecord, is missing"),
        ("index/train-00002.parquet", lambda p: flip_bit(p, 50), "00002.tfrecord, is damaged"),
    ],
)
def test_damage_is_named_with_the_way_on(dest, files, name, damage, message):
    damage(dest / name)
    train = shardkit.open_dataset(dest)["train"]
    for read in (lambda: train[14], lambda: list(train)):
        with pytest.raises(shardkit.DamagedDataset, match=f"{message}.*shardkit repair"):
            read()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["commits"][0]["keys"]["footer"].update(bytes=10**9),
        lambda m: m["splits"]["train"].pop(),
        lambda m: m["splits"]["train"][0].update(name="../../etc/passwd"),
        lambda m: m["splits"].update({"../up": m["splits"].pop("train")}),
        lambda m: m["splits"]["train"][0].update(records=10**15),
        lambda m: m["splits"]["train"][0].update(bytes=-1),
        lambda m: m["splits"]["train"][0]["index"].update(bytes=10**14),
        lambda m: m.update(commits=None),
        lambda m: m.clear(),
    ],
)
def test_an_absurd_manifest_is_refused_even_with_a_right_checksum(dest, files, change):
    edit_manifest(dest, change)
    with pytest.raises(shardkit.DamagedDataset):
        shardkit.open_dataset(dest)["train"][0]


@pytest.mark.parametrize(
    "column", ["offset", "length", "image_offset", "image_length", "label", "crc32c"]
)
def test_an_absurd_index_is_refused_even_with_a_right_checksum(dest, files, column):
    path = dest / "index/train-00000.parquet"
    table = pq.read_table(path)
    field = table.schema.field(column)
    absurd = pa.array([2**31 - 1] * len(table), field.type)
    pq.write_table(table.set_column(table.schema.names.index(column), field, absurd), path)
    checksum = {"bytes": path.stat().st_size, "crc32c": google_crc32c.value(path.read_bytes())}
    edit_manifest(dest, lambda m: m["splits"]["train"][0].update(index=checksum))
    with pytest.raises(shardkit.DamagedDataset, match=r"do not fit|has no class|do not end"):
        shardkit.open_dataset(dest)["train"][0]
    assert not shardkit.verify(dest).ok


def test_no_flipped_bit_changes_what_a_manifest_says(dest, files):
    data = (dest / "manifest.json").read_bytes()
    head, _, tail = data.rpartition(b',"checksum":')
    assert int(tail.removesuffix(b"}\n")) == google_crc32c.value(head)
    for at, byte in enumerate(data.rstrip()):
        with pytest.raises(shardkit.ShardkitError):
            Manifest.decode(data[:at] + bytes([byte ^ 1 << at % 7]) + data[at + 1 :], "")


def test_a_manifest_that_an_editor_has_indented_opens(dest, files):
    path = dest / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), newline="\r\n")
    assert shardkit.verify(dest).ok


def test_a_newer_format_is_refused_by_name(dest, files):
    edit_manifest(dest, lambda m: m.update(format_version=3, splits="anything"))
    with pytest.raises(shardkit.ShardkitError, match=r"is in format 3.*Upgrade shardkit"):
        shardkit.open_dataset(dest)


def test_unknown_fields_are_ignored(dest, files):
    edit_manifest(
        dest, lambda m: [p.update(new=1) for p in (m, *m["commits"], *m["splits"]["train"])]
    )
    assert len(list(shardkit.open_dataset(dest)["train"])) == 30


def test_in_looks_a_key_up_without_reading_a_shard(copy, train):
    for shard in copy.glob("*.tfrecord"):
        shard.unlink()
    split = shardkit.open_dataset(copy)["train"]
    assert train[50].key in split
    assert "no/such.jpg" not in split


@pytest.mark.parametrize("key", [3, None, b"cat/0.jpg"])
def test_a_key_that_is_no_string_is_refused(train, key):
    with pytest.raises(shardkit.UsageError, match="A key is a string"):
        train.get(key)


@pytest.mark.parametrize("failed_before", [False, True])
@pytest.mark.parametrize(
    "name", ["train-00000.tfrecord", "index/train-00000.parquet", "keys/00001.parquet"]
)
def test_an_open_split_works_again_after_a_repair(dest, files, monkeypatch, name, failed_before):
    records = list(shardkit.open_dataset(dest)["train"])
    train = shardkit.open_dataset(dest)["train"]
    loader = train.loader(30, shuffle=False)
    if name.endswith("tfrecord"):
        train[0]  # holds the file open
    elif name.startswith("keys"):
        train.get(min(files))  # holds the footer
    os.truncate(dest / name, 100)
    if failed_before:
        with pytest.raises(shardkit.DamagedDataset):
            [train.get(record.key) for record in records]
    # Another version of Arrow writes other bytes, so a repair can change the manifest.
    monkeypatch.setitem(index.PARQUET_OPTIONS, "compression", "none")
    monkeypatch.setattr(keys, "ROWS_PER_GROUP", 7)
    assert shardkit.repair(dest).ok
    assert [batch.keys for batch in loader] == [[record.key for record in records]]
    assert [train.get(record.key) for record in records] == list(train) == records
