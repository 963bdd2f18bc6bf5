import io
import os
import shlex
import shutil
import tempfile
from importlib.util import find_spec

import pytest
from PIL import Image

import shardkit
from shardkit import DamagedDataset, ShardkitError, UsageError
from shardkit.bench import findings, run
from tests.support.containers import zipped
from tests.support.sources import class_names, flip_bit, jpeg, snapshot, write_tree


def quick(dest, **options):
    defaults = {"readers": ["python"], "seconds": 0.2, "repeats": 1, "concurrency": [2]}
    defaults["image_size"] = 64
    return shardkit.benchmark(dest, **defaults | options)


def small(source, dest, files=None, **options):
    write_tree(source, files or class_names(40))
    shardkit.pack(source, dest, workers=1, **options)


def cases(result):
    return [(c.case.reader, c.case.work, c.case.cache) for c in result.comparisons]


def test_every_reader_runs_its_cases_and_nothing_is_written(packed):
    def state():
        return {path: path.stat().st_mtime_ns for path in packed[0].parent.rglob("*")}

    before = state()
    result = quick(packed[1], readers=["torch", "tensorflow", "python"], seconds=1)
    assert result.not_run == []
    assert cases(result)[0][1:] == ("bytes", "cold")
    assert {t.reader for t in result.comparisons[0].sweep} == {"python", "tensorflow", "torch"}
    assert cases(result)[1:] == [
        ("torch", "decode", "cold"),
        ("tensorflow", "decode", "cold"),
        ("python", "same decoder", "cold"),
    ]
    assert [(c.raw.pipeline, c.shards.pipeline) for c in result.comparisons[1:3]] == [
        (
            "ImageFolder" if find_spec("torchvision") else "Pillow in a DataLoader",
            "split.dataloader",
        ),
        ("tf.data", "split.to_tf_dataset"),
    ]
    assert {"tensorflow", "torch"} <= set(result.versions)
    assert all(trial.cpu_seconds > 0 for c in result.comparisons for trial in c.trials)
    assert state() == before


def test_a_missing_framework_is_not_run_and_has_no_figures(packed, monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    result = quick(packed[1], readers=["torch"])
    assert (result.comparisons, result.speedup) == ([], None)
    assert "torch is not installed" in result.not_run[0].reason


def test_a_broken_framework_is_not_run_and_the_rest_are(packed, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no libtorch')")
    monkeypatch.syspath_prepend(tmp_path)
    result = quick(packed[1], readers=["python", "torch"])
    assert {reader for reader, *_ in cases(result)} == {"python"}
    assert "no libtorch" in result.not_run[0].reason
    assert "Pillow in threads on raw files" in result.verdict


def test_a_missing_kernel_is_declared(source, dest, monkeypatch):
    small(source, dest)
    monkeypatch.setattr(findings, "why_slow", lambda: "The kernel is not built.")
    assert "The kernel is not built." in quick(dest).notes


def test_the_resize_row_predicts_what_its_command_saves(source, dest, tmp_path, monkeypatch):
    small(source, dest, {f"a/{n}.jpg": jpeg(n, 256, 256) for n in range(8)})
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert quick(dest, image_size=224).resizing is None
    resizing = quick(dest, image_size=28).resizing
    assert list(temporary.iterdir()) == []
    *command, resized, flag = shlex.split(resizing.command)
    assert (command, flag) == (["shardkit", "pack", str(dest)], "--resize=32")
    shardkit.pack(dest, resized, resize=32, workers=1)
    before, after = (shardkit.info(d)["splits"]["train"]["bytes"] for d in (dest, resized))
    assert resizing.saved_bytes == pytest.approx(before - after, rel=0.01)


def test_a_moved_source_needs_the_source_option(source, dest, tmp_path):
    small(source, dest)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(ShardkitError, match=r"source/\w+/\d+.jpg is missing.*--source"):
        quick(dest, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert quick(dest, source=moved).scope.source == str(moved)


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda path: flip_bit(path, 300), "has changed"),
        (lambda path: path.write_bytes(path.read_bytes() + b"more"), "has changed"),
        (os.unlink, "is missing"),
    ],
)
def test_one_changed_file_is_named(source, dest, harm, fault):
    small(source, dest, class_names(60))
    last = shardkit.open_dataset(dest)["train"][-1].key  # beyond what is checked before the trials
    harm(source / last)
    with pytest.raises(ShardkitError, match=f"{last} {fault}.*--source"):
        quick(dest)


def test_a_damaged_shard_is_named(source, dest):
    small(source, dest)
    flip_bit(dest / "train-00000.tfrecord", 200)
    with pytest.raises(DamagedDataset, match=r"train-00000\.tfrecord fails its checksum"):
        quick(dest)


def test_converted_images_are_declared_and_still_checked(source, dest):
    png = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "PNG")
    small(source, dest, {"a/0.png": png.getvalue()} | {f"a/{n}.jpg": jpeg(n) for n in range(3)})
    assert any("converted or resized 25%" in note for note in quick(dest).notes)
    (source / "a/0.png").write_bytes(b"another")
    with pytest.raises(ShardkitError, match=r"a/0\.png has changed"):
        quick(dest)


def test_each_side_counts_its_own_bytes_after_a_resize(source, dest):
    small(source, dest, {f"a/{n}.jpg": jpeg(n, 128, 128) for n in range(8)}, resize=32)
    raw, shards = quick(dest).comparisons[0].trials
    assert raw.bytes == sum(map(len, snapshot(source).values()))
    assert shards.bytes == sum(len(r.image) for r in shardkit.open_dataset(dest)["train"])


def test_a_copy_of_a_dataset_is_raced_against_the_first_source(source, dest, tmp_path):
    small(source, tmp_path / "first")
    shardkit.pack(tmp_path / "first", dest, workers=1)
    assert quick(dest).scope.source == str(source)
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(ShardkitError, match="--source"):
        quick(dest)
    assert quick(dest, source=source).comparisons[0].images == 40


def test_a_dataset_without_raw_files_is_raced_against_its_unpacked_sample(source, dest):
    files = {name: jpeg(name, 64, 64) for name in class_names(20)}
    write_tree(source, {"a.zip": zipped(files)})
    shardkit.pack(source / "a.zip", dest, workers=1, resize=32)
    result = quick(dest)
    raw, shards = result.comparisons[0].trials
    assert raw.bytes == shards.bytes > 0
    assert f"packed from {source / 'a.zip'}, so it has no raw files" in result.notes[0]
    assert not os.path.exists(result.scope.source)


def test_commits_from_another_root_stay_out_of_the_sample(source, dest, tmp_path):
    small(tmp_path / "early", dest, ["cat/early.jpg"])
    small(source, dest, append=True)
    scope = quick(dest).scope
    assert (scope.source, scope.records, scope.sampled_images) == (str(source), 41, 40)


def test_awkward_names_are_found(source, dest):
    small(
        source, dest, {"a/caf\udce9.jpg": jpeg(1), "a/b\\xe9 *.jpg": jpeg(2), "a/猫.jpg": jpeg(3)}
    )
    assert quick(dest).comparisons[0].images == 3


def test_sides_on_different_storage_are_declared(packed, gcs):
    gcs.make_bucket("bucket", folder=packed[0])
    assert any("different storage" in n for n in quick(packed[1], source="gs://bucket").notes)
    assert not any("different storage" in note for note in quick(packed[1]).notes)


def test_cloud_storage_gets_a_request_a_file_and_no_write(packed, gcs):
    for name, data in snapshot(packed[0].parent).items():
        gcs.put("bucket", name, data)
    result = quick(
        "gs://bucket/dest", source="gs://bucket/source", readers=["python", "tensorflow", "torch"]
    )
    assert [n.reader for n in result.not_run] == ["tensorflow"]
    assert {cache for *_, cache in cases(result)} == {"remote"}
    assert set(result.training_speedups) == {"python", "torch"}
    assert {request.method for request in gcs.log} == {"GET"}
    raw = [t for c in result.comparisons for t in c.trials if t.side == "raw"]
    fetched = [r for r in gcs.log if r.kind == "media" and r.name.startswith("source/")]
    assert len(fetched) >= sum(trial.images for trial in raw)


@pytest.mark.parametrize(
    "option",
    [
        {"seconds": 0},
        {"seconds": float("nan")},
        {"seconds": "5"},
        {"consume": "4000"},
        {"readers": None},
        {"concurrency": None},
        {"repeats": 0},
        {"readers": ["jax"]},
        {"readers": []},
        {"concurrency": [0]},
        {"concurrency": [100_000]},
        {"consume": -1},
        {"image_size": 0},
        {"out": "gs://bucket/report"},
    ],
)
def test_a_senseless_option_is_named(packed, option):
    with pytest.raises(UsageError, match=f"--{next(iter(option))}".replace("_", "-")):
        quick(packed[1], **option)


def test_the_report_goes_into_neither_input_nor_over_other_files(packed, tmp_path):
    for root in packed:
        with pytest.raises(UsageError, match="only read"):
            quick(packed[1], out=root / "report")
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(UsageError, match=r"report\.md is not from"):
        quick(packed[1], out=tmp_path)
    assert snapshot(tmp_path) == {"report.md": b"mine"}
