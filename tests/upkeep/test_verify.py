import errno
import json
import os
from functools import partial

import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.commit import protocol
from tests.support.inline import pack
from tests.support.sources import flip_bit, snapshot, write_tree

SHARD = "train-00001.tfrecord"


def rows_of(dest):
    return pq.read_table(dest / "index/train-00001.parquet").to_pylist()


def faults(dest, **options):
    return {p.file: p.fault for p in shardkit.verify(dest, **options).problems}


def test_a_sound_dataset_passes_and_is_not_written_to(packed):
    before = snapshot(packed)
    result = shardkit.verify(packed)
    assert (result.ok, result.records, result.shards, result.warnings) == (True, 37, 4, [])
    assert snapshot(packed) == before


@pytest.mark.parametrize("place", [0, 9, 12, 400, -30, -1])
def test_a_flipped_bit_anywhere_in_a_record_names_its_shard_and_key(packed, place):
    row = rows_of(packed)[4]
    flip_bit(packed / SHARD, row["offset"] + place % row["length"])
    (problem,) = shardkit.verify(packed).problems
    assert (problem.file, problem.fault, problem.keys) == (SHARD, "checksum", [row["key"]])
    assert SHARD in problem.message and row["key"] in problem.message


@pytest.mark.parametrize("quick", [False, True])
def test_a_cut_or_missing_shard_names_the_records_that_are_lost(packed, quick):
    rows = rows_of(packed)
    keys = [row["key"] for row in rows]
    os.truncate(packed / SHARD, rows[7]["offset"] + 20)
    (problem,) = shardkit.verify(packed, quick=quick).problems
    assert (problem.fault, problem.keys) == ("size", keys[7:])
    (packed / SHARD).unlink()
    (problem,) = shardkit.verify(packed, quick=quick).problems
    assert (problem.fault, problem.keys, problem.records) == ("missing", keys, len(keys))


@pytest.mark.parametrize("quick", [False, True])
def test_the_loss_or_growth_of_any_file_is_found(packed, quick):
    for name, data in snapshot(packed).items():
        if name != "manifest.json" and not name.startswith(".shardkit/"):
            (packed / name).unlink()
            assert faults(packed, quick=quick) == {name: "missing"}
            (packed / name).write_bytes(data + b"\n")
            assert list(faults(packed, quick=quick)) == [name]
            (packed / name).write_bytes(data)


@pytest.mark.parametrize(
    "name", ["index/val-00000.parquet", "index/val-00000.idx", "keys/00001.parquet"]
)
def test_quick_finds_a_flipped_bit_in_any_index(packed, name):
    flip_bit(packed / name, 20)
    assert faults(packed, quick=True) == {name: "checksum"}


def test_an_edited_line_of_the_skipped_list_is_stale(packed):
    flip_bit(packed / "skipped.jsonl", 12)
    assert faults(packed) == {"skipped.jsonl": "stale"}


def test_a_file_that_a_trainers_glob_would_take_is_a_stray(packed):
    strays = ["train-00009.tfrecord", "val-old", "test-00000.tfrecord", "index/val-00001.parquet"]
    write_tree(packed, dict.fromkeys([*strays, "README.md", "report.html"], b"x"))
    assert faults(packed) == dict.fromkeys(strays, "stray")


@pytest.mark.parametrize(
    "step", [(protocol.CommitProtocol, "_change_manifest"), (protocol, "write_derived")]
)
def test_a_commit_in_progress_is_no_damage(packed, source, monkeypatch, step):
    seen, original = [], getattr(*step)

    def watched(*arguments):
        seen.append(shardkit.verify(packed))
        return original(*arguments)

    monkeypatch.setattr(*step, watched)
    write_tree(source, ["train/elk/new.jpg"])
    pack(source, packed, append=True)
    assert [(result.ok, len(result.warnings)) for result in seen] == [(True, 1)]


def test_a_disk_error_in_one_shard_does_not_hide_other_damage(packed, monkeypatch):
    bad = (packed / SHARD).stat().st_ino

    def failing(read, descriptor, *arguments):
        if os.fstat(descriptor).st_ino == bad:
            raise OSError(errno.EIO, "Input/output error")
        return read(descriptor, *arguments)

    for name in ("pread", "readv"):
        monkeypatch.setattr(os, name, partial(failing, getattr(os, name)))
    flip_bit(packed / "val-00000.tfrecord", 99)
    assert faults(packed) == {SHARD: "unreadable", "val-00000.tfrecord": "checksum"}


def test_quick_downloads_no_shard(gcs, uploaded):
    gcs.log.clear()
    assert shardkit.verify(uploaded, quick=True, anonymous=True).ok
    fetched = {request.name.rpartition(".")[2] for request in gcs.log if request.kind == "media"}
    assert "parquet" in fetched and "tfrecord" not in fetched


def test_the_command_exits_1_on_damage(packed, command):
    assert command("verify", packed).exit_code == 0
    flip_bit(packed / SHARD, 99)
    plain, document = command("verify", packed), command("verify", packed, "--json")
    assert (plain.exit_code, document.exit_code) == (1, 1)
    assert SHARD in plain.stdout and "shardkit repair" in plain.stdout
    assert json.loads(document.stdout)["problems"][0]["keys"] == [rows_of(packed)[0]["key"]]
