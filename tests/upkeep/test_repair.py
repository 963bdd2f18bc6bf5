import itertools
import os
import shutil

import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.format import index
from shardkit.planning import recorded_options
from shardkit.storage.local import LocalStore
from shardkit.upkeep.repair import run
from shardkit.upkeep.repair import source as commit_source
from shardkit.upkeep.repair.staging import Staging
from tests.support.inline import contents, pack, skipped, work_files
from tests.support.sources import flip_bit, jpeg, snapshot, write_tree
from tests.support.stores import Faults, Killed

SHARD, INDEX, IDX = "train-00001.tfrecord", "index/train-00001.parquet", "index/train-00001.idx"
KEYS = "keys/00001.parquet"


def damage_record(dest, row=2):
    found = pq.read_table(dest / INDEX).to_pylist()[row]
    flip_bit(dest / SHARD, found["image_offset"] + 50)
    return found["key"]


def remove(dest, *patterns):
    for path in [path for pattern in patterns for path in dest.glob(pattern)]:
        path.unlink()


def indexes(dest):
    return {path.name: pq.read_table(path).to_pylist() for path in dest.glob("index/*.parquet")}


@pytest.fixture
def newer_parquet(packed, monkeypatch):
    """From here on, indexes come out in other bytes, as after an upgrade of Arrow."""
    monkeypatch.setitem(index.PARQUET_OPTIONS, "compression", "snappy")


def test_a_sound_dataset_is_left_alone(packed):
    before, result = snapshot(packed), shardkit.repair(packed)
    assert (result.ok, result.repaired, snapshot(packed)) == (True, [], before)


@pytest.mark.parametrize("dataset", ["packed", "with_meta"])
def test_any_one_file_comes_back_byte_for_byte(request, dataset):
    dest = request.getfixturevalue(dataset)
    before = snapshot(dest)
    for name in before:
        if name != "manifest.json" and not name.startswith(".shardkit/"):
            (dest / name).unlink()
            result = shardkit.repair(dest)
            assert (result.ok, result.repaired, result.warnings) == (True, [name], [])
            assert snapshot(dest) == before


def test_the_manifest_and_key_tables_bring_back_all_else_with_one_scan_a_commit(
    packed, source, monkeypatch
):
    write_tree(source, [f"train/elk/{n}.jpg" for n in range(4)])
    pack(source, packed, append=True, seed=1, num_shards=2)
    before, scans, scan = snapshot(packed), [], commit_source.commit_keys
    monkeypatch.setattr(
        commit_source, "commit_keys", lambda *a: scans.append(a[1].version) or scan(*a)
    )
    remove(packed, "*.tfrecord", "index/*", "*.txt", "*.jsonl", "[df]*.json")
    assert shardkit.repair(packed).ok
    assert snapshot(packed) == before
    assert scans == [1, 2]


def test_more_rows_than_fit_in_memory_are_repaired_in_batches(packed, monkeypatch):
    monkeypatch.setattr(run, "_ROWS_AT_ONCE", 15)
    before = snapshot(packed)
    remove(packed, "*.tfrecord")
    assert shardkit.repair(packed).ok
    assert snapshot(packed) == before


@pytest.mark.parametrize("also", [(), (INDEX, IDX), (KEYS,)])
def test_only_the_damaged_record_needs_its_source_file(packed, source, also):
    sound, key = (packed / SHARD).read_bytes(), damage_record(packed)
    image = (source / key).read_bytes()
    shutil.rmtree(source)
    write_tree(source, {key: image})
    remove(packed, *also)
    assert shardkit.repair(packed).ok
    assert (packed / SHARD).read_bytes() == sound
    assert shardkit.verify(packed).ok


def test_bytes_added_to_a_shard_are_removed_without_the_source(packed, lose_source):
    before = snapshot(packed)
    (packed / SHARD).write_bytes(before[SHARD] + b"more")
    lose_source()
    assert shardkit.repair(packed).ok
    assert snapshot(packed) == before


def test_a_moved_source_is_asked_for_and_then_used(packed, source, tmp_path, command):
    before, key = snapshot(packed), damage_record(packed)
    shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(source)
    refused = command("repair", packed)
    assert refused.exit_code == 1
    assert f"1 file missing ({key})" in refused.stdout and "--source" in refused.stdout
    assert command("repair", packed, "--source", tmp_path / "moved").exit_code == 0
    assert snapshot(packed) == before


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("same_size", [True, False])
def test_a_changed_source_file_is_named_and_never_stored(packed, source, indexed, same_size):
    key = damage_record(packed)
    if same_size:
        flip_bit(source / key, 30)  # in a quantisation table, so that it still decodes
    else:
        (source / key).write_bytes(jpeg("other", 64, 64))
    os.utime(source / key, (1, 1))
    if not indexed:
        remove(packed, INDEX)
    before, result = snapshot(packed), shardkit.repair(packed)
    assert (result.ok, result.repaired, snapshot(packed)) == (False, [], before)
    assert key in result.problems[0].message.partition("Not repaired")[2]


def test_other_codec_versions_are_named_when_they_give_other_bytes(source, dest, png, monkeypatch):
    write_tree(source, {"a.png": png})
    pack(source, dest)
    remove(dest, "*.tfrecord")
    rules, codecs = recorded_options.image_rules, recorded_options.codecs()
    monkeypatch.setattr(
        recorded_options, "image_rules", lambda options: rules({**options, "quality": 50})
    )
    newer = {**codecs, "pillow": "99.0", "shardkit": "99.0"}
    monkeypatch.setattr(recorded_options, "codecs", lambda: newer)
    (problem,) = shardkit.repair(dest).problems
    assert f"pillow was {codecs['pillow']} and is now 99.0" in problem.message
    assert "shardkit was" not in problem.message


def test_a_shard_of_another_pack_under_the_same_name_is_replaced(source, dest, tmp_path):
    write_tree(source, {f"{n}.jpg": jpeg(n, 64, 64) for n in range(4)})
    pack(source, dest)
    pack(source, tmp_path / "small", resize=16)
    before = snapshot(dest)
    shutil.copy(tmp_path / "small/train-00000.tfrecord", dest)
    remove(dest, "index/*")
    assert shardkit.repair(dest).ok
    assert snapshot(dest) == before


def test_a_repacked_dataset_is_repaired_from_the_first(packed, tmp_path, lose_source):
    pack(packed, second := tmp_path / "second", num_shards="train=2,val=1")
    before = snapshot(second)
    lose_source()
    remove(second, "*.tfrecord", "index/*")
    assert shardkit.repair(second).ok
    assert snapshot(second) == before
    remove(second, SHARD)
    remove(packed, "*.tfrecord")
    assert "the source cannot be read" in shardkit.repair(second).problems[0].message


def test_indexes_are_rebuilt_without_the_source_and_recorded_anew(
    packed, newer_parquet, lose_source
):
    before, manifest = indexes(packed), (packed / "manifest.json").read_bytes()
    for row in itertools.chain(*before.values()):
        row["note"] = row["note"] and "converted"
    lose_source()
    remove(packed, "index/*")
    result = shardkit.repair(packed)
    assert (result.ok, len(result.warnings), indexes(packed)) == (True, 1, before)
    assert (packed / "manifest.json").read_bytes() != manifest
    assert shardkit.verify(packed).ok


def test_quick_never_makes_an_index_from_a_damaged_shard(packed):
    damage_record(packed)
    remove(packed, INDEX)
    (problem,) = shardkit.repair(packed, quick=True).problems
    assert "without --quick" in problem.message
    assert not (packed / INDEX).exists()


@pytest.mark.parametrize("moment", [(Staging, "install"), (LocalStore, "replace")])
def test_an_append_that_commits_during_a_repair_loses_nothing(
    packed, source, newer_parquet, monkeypatch, moment
):
    original, calls = getattr(*moment), itertools.count()

    def after_an_append(*arguments):
        if next(calls) == 0:
            write_tree(source, ["train/elk/new.jpg"])
            pack(source, packed, append=True)
        return original(*arguments)

    monkeypatch.setattr(*moment, after_an_append)
    remove(packed, INDEX, "dataset_info.json")
    assert shardkit.repair(packed).ok
    assert contents(packed)["train"]["train/elk/new.jpg"] == "elk"
    assert shardkit.verify(packed).ok


def test_a_repair_killed_at_any_write_harms_nothing_and_can_be_run_again(packed, newer_parquet):
    expected, sound = contents(packed), snapshot(packed)
    for step in itertools.count():
        write_tree(packed, sound)
        damage_record(packed)
        remove(packed, INDEX, IDX, "features.json")
        with pytest.MonkeyPatch.context() as patch:
            Faults(patch, LocalStore, "killed", step, copying=True)
            try:
                shardkit.repair(packed)
                break
            except Killed:
                pass
        hurt = {problem.file for problem in shardkit.verify(packed).problems}
        assert hurt <= {SHARD, INDEX, IDX, "features.json"}
        assert shardkit.repair(packed).ok
        assert (contents(packed), work_files(snapshot(packed))) == (expected, [])
    assert step == 4 * 3 + 3  # three for each file; the manifest, its copy and the folder


def test_a_repair_killed_between_a_moves_copy_and_its_delete_can_be_run_again(packed):
    def copy_and_die(store, pairs, **_):
        shutil.copy(*map(store.locate, pairs[0]))
        raise Killed

    before = snapshot(packed)
    remove(packed, SHARD, INDEX)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(LocalStore, "move", copy_and_die)
        shardkit.repair(packed)
    assert shardkit.repair(packed).repaired == [INDEX]
    assert snapshot(packed) == before


def test_a_key_table_rebuilt_without_the_source_serves_get_append_and_repair(
    packed, source, tmp_path
):
    before = snapshot(packed, "*.tfrecord")
    source.rename(tmp_path / "away")
    flip_bit(packed / KEYS, 100)
    result = shardkit.repair(packed)
    assert (result.ok, result.repaired, len(result.warnings)) == (True, [KEYS], 1)
    assert shardkit.verify(packed).ok
    for split in shardkit.open_dataset(packed).values():
        assert all(split.get(record.key) == record for record in split)
    (tmp_path / "away").rename(source)
    remove(packed, "val-*")
    assert shardkit.repair(packed).ok
    assert snapshot(packed, "*.tfrecord") == before
    assert skipped(packed) == {"train/dog/empty.jpg": "empty"}


def test_a_rebuilt_key_table_does_not_vouch_for_a_file_that_changed(packed, source):
    flip_bit(source / "train/cat/0.jpg", 30)
    os.utime(source / "train/cat/0.jpg", (1, 1))
    remove(packed, KEYS)
    assert shardkit.repair(packed).ok
    with pytest.raises(shardkit.ShardkitError, match=r"train/cat/0\.jpg"):
        pack(source, packed, append=True)


@pytest.mark.parametrize("name", [KEYS, "keys/00002.parquet"])
def test_a_key_table_comes_back_exactly_though_two_commits_skipped_one_file(packed, source, name):
    write_tree(source, {"train/elk/new.jpg": jpeg(), "train/elk/void.jpg": b""})
    if name == KEYS:
        (source / "train/elk/void.jpg").unlink()
    pack(source, packed, append=True)
    before = snapshot(packed)
    remove(packed, name)
    result = shardkit.repair(packed)
    assert (result.ok, result.warnings, snapshot(packed)) == (True, [], before)


def test_a_key_table_that_comes_out_otherwise_keeps_the_versions_of_unchanged_files(packed, source):
    def versions():
        rows = pq.read_table(packed / KEYS).to_pylist()
        return {row["key"]: row["version"] for row in rows if row["shard"] is not None}

    write_tree(source, ["train/dog/empty.jpg"])  # mended, so no file says why it was skipped
    pack(source, packed, append=True)
    flip_bit(source / "train/cat/0.jpg", 30)
    expected = {**versions(), "train/cat/0.jpg": 0}
    remove(packed, KEYS)
    (warning,) = shardkit.repair(packed).warnings
    assert versions() == expected
    assert "1 source file" in warning


def test_a_rebuilt_key_table_keeps_the_exclusion_of_a_file_skipped_earlier(
    packed, source, tmp_path
):
    write_tree(source, ["train/elk/new.jpg"])
    (tmp_path / "drop.txt").write_text("train/dog/empty.jpg\n")
    pack(source, packed, append=True, exclude=tmp_path / "drop.txt")
    remove(packed, "keys/00002.parquet")
    assert shardkit.repair(packed).ok
    assert shardkit.verify(packed).ok
    write_tree(source, ["train/dog/empty.jpg"])
    assert pack(source, packed, append=True).packed == 0


def test_what_was_left_out_is_never_forgotten(packed):
    remove(packed, KEYS, "skipped.jsonl", "features.json")
    result = shardkit.repair(packed)
    assert [problem.file for problem in result.problems] == [KEYS, "skipped.jsonl"]
    assert result.repaired == ["features.json"]


def test_a_stray_file_is_reported_and_never_deleted(packed):
    write_tree(packed, {"train-notes.txt": b"mine"})
    assert [problem.fault for problem in shardkit.repair(packed).problems] == ["stray"]
    assert (packed / "train-notes.txt").read_bytes() == b"mine"


def test_a_dataset_in_a_bucket_is_repaired_though_replies_are_lost(gcs, uploaded, monkeypatch):
    sound = gcs.get("bucket", f"out/{SHARD}")
    gcs.put("bucket", f"out/{SHARD}", sound[:2000])
    gcs.delete("bucket", "out/index/train-00000.parquet")
    monkeypatch.setitem(index.PARQUET_OPTIONS, "compression", "snappy")
    gcs.inject("lost", lambda request: request.kind == "upload" and b"format_v" in request.body)
    gcs.inject("lost", lambda request: request.kind == "move")
    assert shardkit.repair(uploaded, anonymous=True).ok
    assert [request.fault for request in gcs.log].count("lost") == 2
    assert gcs.get("bucket", f"out/{SHARD}") == sound
    assert shardkit.verify(uploaded, anonymous=True).ok
    assert work_files(name.removeprefix("out/") for name in gcs.names("bucket")) == []


def test_notes_come_back_from_the_source_when_indexes_and_key_table_are_both_lost(packed, source):
    before = indexes(packed)
    remove(packed, "index/*.parquet", KEYS)
    assert shardkit.repair(packed).ok
    assert indexes(packed) == before
    pack(source, packed, append=True)
    assert shardkit.open_dataset(packed).version == 1


def test_a_list_file_as_the_source_is_refused_before_any_work(with_meta, source):
    with pytest.raises(shardkit.UsageError, match="is not a folder"):
        shardkit.repair(with_meta, source=source / "list.jsonl")
