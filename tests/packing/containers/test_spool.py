"""Temporary storage: announced, resumed and cleared. Rows of bytes always go through it."""

import pyarrow as pa
import pytest

import shardkit
from shardkit.sources.containers import listing
from shardkit.sources.containers.spool import Spool
from shardkit.stages import spooling
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import plan
from tests.support import inline
from tests.support.containers import archived, hugging_face, tarred, tfrecords
from tests.support.sources import class_names, jpeg, snapshot, write_tree

PETS = {name: jpeg(name) for name in class_names(12)}
ROWS = [{"key": key, "image": image, "label": key[:3]} for key, image in PETS.items()]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    write_tree(root / "in", PETS)
    inline.pack(root / "in", root / "out")
    return snapshot(root / "out", "*.tfrecord")


def planned_rows(rows, dest, **options):
    return plan(begin(spooling.with_rows_stored(Job.of(rows, dest, options))), [])


def pack_rows(rows, dest, **options):
    return inline.finished(planned_rows(rows, dest, **options))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_only_what_cannot_be_read_in_place_is_announced_and_stored(name, source, dest):
    write_tree(source, {name: archived(name, PETS)})
    needed = name == "a.tar.gz"
    forecast = inline.pack(source / name, dest, dry_run=True)
    assert (len(forecast.warnings), dest.exists()) == (needed, False)
    notices = begin(Job.of(source / name, dest, {})).notices()
    assert ["they need about" in notice for notice in notices] == [True] * needed
    run = inline.planned(source / name, dest)
    assert (run.spool.size() > 0) == needed


@pytest.mark.parametrize("done", range(7))
def test_a_pass_that_is_killed_stores_nothing_twice(done, source, dest, shards, monkeypatch):
    files = list(PETS.items())
    write_tree(source, {f"{n}.tgz": tarred(files[n::2], "w:gz") for n in range(2)})
    monkeypatch.setattr(listing, "_BATCH_MEMBERS", 3)
    saved, read, save, members_of = [], [], Spool.save, listing.members_of

    def save_until_killed(self, name, data):
        if len(saved) == done and not killed:
            raise KeyboardInterrupt
        saved.append(name)
        save(self, name, data)

    monkeypatch.setattr(Spool, "save", save_until_killed)
    killed = False
    with pytest.raises(KeyboardInterrupt):
        inline.planned(source / "*.tgz", dest)
        raise KeyboardInterrupt
    killed = True
    monkeypatch.setattr(listing, "members_of", lambda *a: read.append(a) or members_of(*a))
    inline.pack(source / "*.tgz", dest)
    assert len(saved) == len(set(saved)) == 6  # two segments and a listing for each archive
    assert len(read) == 2 - done // 3
    assert snapshot(dest, "*.tfrecord") == shards
    assert inline.work_files(snapshot(dest)) == []


def test_a_refusal_clears_a_small_spool_and_names_a_large_one(source, dest, monkeypatch):
    write_tree(source, {"a.tgz": tarred({"a/b/1.jpg": jpeg(), "c/d/2.jpg": jpeg(2)}, "w:gz")})
    with pytest.raises(shardkit.UsageError, match=r"Choose the labels") as refusal:
        inline.pack(source / "a.tgz", dest)
    job = Job.of(source / "a.tgz", dest, {})
    with monkeypatch.context() as patch:
        patch.setattr(spooling, "KEPT_FROM_BYTES", 1)
        spooling.clear_after(refusal.value, job)
    assert f"{job.spool(1).location} are kept" in str(refusal.value)
    with pytest.raises(shardkit.UsageError, match=r"Choose the labels"):
        shardkit.pack(source / "a.tgz", dest, workers=1)
    assert inline.work_files(snapshot(dest)) == []


def test_a_damaged_spool_stops_the_pack(source, dest):
    write_tree(source, {"a.tgz": tarred(PETS, "w:gz")})
    run = inline.planned(source / "a.tgz", dest)
    for name in run.job.store.files(run.spool.folder):
        (dest / name).write_bytes(b"")
    with pytest.raises(shardkit.StorageError, match=r"The temporary file .* has changed"):
        inline.finished(run)


def test_a_generator_of_rows_packs_like_the_folder(dest, shards):
    assert shardkit.pack((row for row in reversed(ROWS)), dest, workers=1).packed == 12
    assert snapshot(dest, "*.tfrecord") == shards
    assert inline.work_files(snapshot(dest)) == []
    assert pack_rows(ROWS, dest).status == "up_to_date"
    summary = pack_rows(
        [*ROWS, ROWS[0], {"key": "x", "image": jpeg(), "label": "cat"}], dest, append=True
    )
    assert (summary.packed, summary.known, summary.ignored) == (1, 12, {"repeated": 1})


def test_a_table_with_bytes_packs_like_the_folder(dest, shards):
    pack_rows(pa.Table.from_pylist(ROWS), dest)
    assert snapshot(dest, "*.tfrecord") == shards


def test_rows_bring_splits_and_meta_or_only_bytes(dest, tmp_path):
    rows = [
        {"key": n, "image": memoryview(jpeg(n)), "split": split, "size": n, "meta": {"label": [n]}}
        for n, split in enumerate(["train", "val"])
    ]
    pack_rows(rows, dest)
    [record] = shardkit.open_dataset(dest)["val"]
    assert (record.key, record.label, record.meta) == ("1", None, {"label": [1], "size": 1})
    assert pack_rows(PETS.values(), tmp_path / "bare").packed == 12


def test_rows_resume_only_if_they_are_the_same(dest, shards):
    planned_rows(ROWS, dest)
    with pytest.raises(shardkit.ShardkitError, match=r"the rows differ"):
        pack_rows([*ROWS[1:], ROWS[0] | {"image": jpeg(1)}], dest)
    pack_rows(ROWS[::-1], dest)
    assert snapshot(dest, "*.tfrecord") == shards


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"key": "a", "image": "a.jpg"}, "A row has no bytes under 'image'"),
        ({"key": "a" * 16_385, "image": b"x"}, "is longer than 16,384 bytes"),
        ({"key": " ", "image": b"x"}, "'key' is blank"),
        ({"key": "cat/0.jpg", "image": b"x"}, "different images have the key cat/0.jpg"),
        ({"key": "a", "image": b"x", "mask": b"y"}, "The record a: a value of type bytes"),
    ],
)
def test_a_bad_row_is_named(row, message, dest):
    with pytest.raises(shardkit.UsageError, match=message):
        pack_rows([*ROWS, row], dest)


def test_shards_of_rows_are_repaired_only_from_a_folder(dest, source, shards):
    pack_rows(ROWS, dest)
    (dest / "train-00000.tfrecord").unlink()
    assert "came as bytes" in str(shardkit.repair(dest).problems)
    write_tree(source, PETS)
    assert shardkit.repair(dest, source=source).ok
    assert snapshot(dest, "*.tfrecord") == shards


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.parquet", "a.tfrecord"])
def test_containers_and_the_spool_may_lie_in_a_bucket(name, gcs, shards):
    writers = {"a.parquet": hugging_face, "a.tfrecord": tfrecords}
    gcs.put(
        "bucket", f"in/{name}", writers[name](ROWS) if name in writers else archived(name, PETS)
    )
    inline.pack(f"gs://bucket/in/?{name[1:]}", "gs://bucket/out")
    assert {shard: gcs.get("bucket", f"out/{shard}") for shard in shards} == shards
    assert inline.work_files(n.removeprefix("out/") for n in gcs.names("bucket")) == []
