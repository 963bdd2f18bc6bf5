"""The main job, from a folder to shards that TensorFlow alone can read."""

import multiprocessing
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.engines.local.decoders import Decoders
from shardkit.sources import base
from shardkit.stages import plan_files, write
from shardkit.stages.commit import commit
from shardkit.stages.write import write_shard, write_tasks
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """1,203 files with heavy-tailed sizes, packed into five shards."""
    root = tmp_path_factory.mktemp("photos")
    padding = (200 * np.random.default_rng(0).pareto(1.3, 1203)).astype(int)
    names = class_names(1203)
    files = {name: jpeg(n % 50) + bytes(padding[n]) for n, name in enumerate(names)}
    write_tree(root / "source", files)
    return root, files, shardkit.pack(root / "source", root / "dest", num_shards=5, workers=2)


def test_tensorflow_alone_reads_every_image_once_with_its_label(photos):
    tf = pytest.importorskip("tensorflow")
    root, files, summary = photos
    spec = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/filename": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }
    shards = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{root}/dest/train-*"))
    rows = tf.io.parse_example(next(iter(shards.batch(5000))), spec)
    images, keys, labels = (rows[name].numpy() for name in spec)
    assert sorted(zip([key.decode() for key in keys], images, strict=True)) == sorted(files.items())
    assert [summary.classes[label] for label in labels] == [key[:3].decode() for key in keys]
    assert tf.io.decode_jpeg(images[0]).shape == (16, 24, 3)


def test_files_on_disk_are_balanced_and_the_summary_says_by_how_much(photos):
    root, _, summary = photos
    sizes = [path.stat().st_size for path in root.glob("dest/train-*")]
    train = summary.splits["train"]
    assert train.byte_spread == pytest.approx(np.ptp(sizes) / np.mean(sizes))
    assert train.byte_spread <= 0.001
    assert (train.shards, train.record_spread) == (5, 1)


def test_classes_are_mixed_across_shards_and_within_each(photos):
    for index in photos[0].glob("dest/index/*.parquet"):
        labels = pq.read_table(index)["label"].to_pylist()
        for half in (labels[:120], labels[120:]):
            assert min(Counter(half)[label] for label in range(3)) >= 22


def test_the_text_index_tiles_the_shard(photos):
    lines = (photos[0] / "dest/index/train-00000.idx").read_text().splitlines()
    data, end = (photos[0] / "dest/train-00000.tfrecord").read_bytes(), 0
    for offset, length in (map(int, line.split(" ")) for line in lines):
        assert (offset, length) == (end, int.from_bytes(data[offset : offset + 8], "little") + 16)
        end += length
    assert end == len(data)


def test_bytes_depend_on_neither_workers_nor_batching_nor_place(photos, tmp_path, monkeypatch):
    root = photos[0]
    shutil.copytree(root / "source", tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.setattr(plan_files, "_ROWS_PER_GROUP", 7)
    shardkit.pack(tmp_path / "moved", tmp_path / "dest", num_shards=5, workers=3)
    assert snapshot(tmp_path / "dest", "train-*") == snapshot(root / "dest", "train-*")


@pytest.mark.parametrize("limit", ["_SMALL_IMAGE_BYTES", "_WORTH_PROCESSES"])
def test_spare_cores_change_no_byte_in_threads_or_processes(source, tmp_path, monkeypatch, limit):
    odd = {"cat/cut.jpg": jpeg()[:-99], "cat/wide.jpg": jpeg(1, 90, 60), "cat/gone.jpg": jpeg()}
    write_tree(source, {name: jpeg(n % 9) for n, name in enumerate(class_names(300))} | odd)
    alone, spread = (inline.planned(source, tmp_path / name, resize=32) for name in "ab")
    (source / "cat/gone.jpg").unlink()
    inline.finished(alone)
    monkeypatch.setattr(write, limit, 0)
    with Decoders() as decoders:
        write_shard(write_tasks(spread)[0], threads=3, delegate=decoders.judge)
        assert bool(decoders._workers) == (limit == "_WORTH_PROCESSES")
    summary = commit(spread)
    assert (summary.skipped, summary.converted) == ({"missing": 1, "truncated": 1}, {"resized": 1})
    assert snapshot(tmp_path / "b", "train-*") == snapshot(tmp_path / "a", "train-*")


def test_another_seed_gives_another_order(photos, dest):
    inline.pack(photos[0] / "source", dest, num_shards=5, seed=1)
    ours, theirs = (list(inline.contents(d)["train"]) for d in (dest, photos[0] / "dest"))
    assert ours != theirs
    assert sorted(ours) == sorted(theirs)


def test_a_dry_run_forecasts_the_pack_and_writes_nothing(photos, dest):
    forecast = shardkit.pack(photos[0] / "source", dest, num_shards=5, dry_run=True)
    assert not dest.exists()
    assert (forecast.packed, forecast.classes) == (1203, ["cat", "dog", "owl"])
    assert forecast.splits["train"].bytes == pytest.approx(photos[2].splits["train"].bytes, 1e-3)


def test_a_finished_run_leaves_no_temporary_files(photos):
    assert inline.work_files(snapshot(photos[0] / "dest")) == []


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_an_unguarded_script_packs_once(source, dest, tmp_path, method):
    write_tree(source, class_names(6))
    script = tmp_path / "script.py"
    script.write_text(
        f"import multiprocessing, shardkit\nmultiprocessing.set_start_method({method!r})\n"
        f"print(shardkit.pack({str(source)!r}, {str(dest)!r}).packed)"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "6\n"


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({}, "nowhere", "does not exist"),
        ({"a/notes.md": b"x"}, "a", r"no images.*\.md \(1\)"),
        ({"a.tar.gz": b"x"}, "a.tar.gz", "cut short, damaged or not what its name says"),
        ({"a.7z": b"x"}, "a.7z", "only zip and tar are read"),
        ({"a/part.zip": b"x"}, "a", r"quoted glob: 'FOLDER/\*\.zip'"),
        ({"t-00000-of-00002": b"x"}, "t-00000-of-00002", "no TFRecord starts at byte 0"),
        ({"a/t.tfrecord": b"x"}, "a", r"quoted glob: 'FOLDER/\*\.tfrecord'"),
        ({"a/1.jpg": jpeg()}, "a/1.jpg", "is a file"),
        ({"a/1.jpg": jpeg()}, "a/*.png", "no images"),
    ],
)
def test_a_bad_source_gets_one_message_and_nothing_is_written(source, dest, files, given, message):
    write_tree(source, files)
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(source / given, dest)
    assert not dest.exists()


def test_an_empty_source_is_refused(source, dest):
    source.mkdir()
    with pytest.raises(shardkit.ShardkitError, match="is empty"):
        inline.pack(source, dest)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("source/out", "inside the source"),
        ("link/out", "inside the source"),
        ("source", "inside the source"),
        ("theirs", "holds other files"),
        ("theirs/thesis.tex", "is a file"),
    ],
)
def test_a_bad_destination_is_left_as_it_was(source, tmp_path, target, message):
    write_tree(tmp_path, {"source/a/1.jpg": jpeg(), "theirs/thesis.tex": b"draft"})
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(source, tmp_path / target, restart=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_size": "big"}, "--shard-size must be a size"),
        ({"shard_size": 128}, "Give a unit"),
        ({"shard_size": "-5MB"}, "--shard-size"),
        ({"num_shards": 0}, "--num-shards"),
        ({"num_shards": "val=2"}, "names val"),
        ({"num_shards": 2, "shard_size": "1MB"}, "not both"),
        ({"split": "train=0.9,val=0.2"}, "add up to 1"),
        ({"split_name": "all"}, "cannot name a split"),
        ({"label_pattern": "cat"}, "needs a .group."),
        ({"max_skipped": "lots"}, "--max-skipped"),
        ({"path_column": "x"}, "does not apply"),
        ({"shard_sise": 1}, "Did you mean shard_size"),
    ],
)
def test_nonsense_is_a_usage_error(source, dest, options, message):
    write_tree(source, class_names(3))
    with pytest.raises(shardkit.UsageError, match=message):
        inline.pack(source, dest, **options)
    assert not dest.exists()


def test_past_the_limit_of_one_run_it_points_to_append(source, dest, monkeypatch):
    write_tree(source, class_names(4))
    monkeypatch.setattr(base, "MAX_IMAGES", 3)
    with pytest.raises(shardkit.ShardkitError, match="--append"):
        inline.pack(source, dest)
