"""PackImages and PackRows inside a user's own pipeline."""

import json
import random
from dataclasses import replace

import apache_beam as beam
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.window import FixedWindows, TimestampedValue

import shardkit
from shardkit.beam import PackImages, PackRows
from shardkit.engines.beam import steps, transforms
from shardkit.stages.job import Job
from shardkit.stages.shelf import Shelf
from tests.beam.alike import OPTIONS, assert_alike, temporary
from tests.support.sources import class_names, snapshot

ROWS = [
    {"path": name, "label": name.split("/")[1], "split": "train", "meta": {"rank": rank}}
    for rank, name in enumerate(class_names(48, prefix="train/"))
]

outputs = []


def keep(element):
    outputs.append(element)


def run(build, *flags):
    """Return the pipeline's elements and its counters."""
    pipeline = beam.Pipeline(options=PipelineOptions(list(flags), runner="FnApiRunner"))
    outputs.clear()
    build(pipeline) | beam.Map(keep)
    counters = pipeline.run().metrics().query(MetricsFilter().with_namespace("shardkit"))
    return list(outputs), {c.key.metric.name: c.result for c in counters["counters"]}


def pack_rows(rows, dest, photos, *flags, **options):
    transform = PackRows(dest, image_root=photos, num_shards=3, **options)
    return run(lambda pipeline: pipeline | beam.Create(rows) | transform, *flags)[0][-1]


def test_one_summary_follows_the_commit_and_the_counters_agree(photos, dest, reference):
    [summary], counters = run(lambda pipeline: pipeline | PackImages(photos, dest, **OPTIONS))
    assert_alike(summary, reference)
    assert {name: count for name, count in counters.items() if count} == {
        "files_listed": 62,
        "shards_planned": 8,
        "shards_written": 8,
        "images_packed": 60,
        "images_skipped": 1,
        "bytes_written": sum(path.stat().st_size for path in dest.glob("*.tfrecord")),
    }


def test_a_later_step_can_open_the_dataset(photos, dest):
    with beam.Pipeline(options=PipelineOptions([], runner="FnApiRunner")) as pipeline:
        summary = pipeline | PackImages(photos, dest)
        sizes = summary | beam.Map(lambda s: len(shardkit.open_dataset(s.dest)["val"]))
        assert_that(sizes, equal_to([12]))


def test_a_dry_run_leaves_no_file(photos, dest):
    [summary], _ = run(lambda pipeline: pipeline | PackImages(photos, dest, dry_run=True))
    assert (summary.status, summary.packed, snapshot(dest)) == ("dry_run", 61, {})


def test_listings_may_be_stored_in_many_files(photos, dest, reference, monkeypatch):
    monkeypatch.setattr(Shelf, "piece_rows", 2)
    [summary], _ = run(lambda pipeline: pipeline | PackImages(photos, dest, **OPTIONS))
    assert_alike(summary, reference)


def test_a_listing_delivered_twice_counts_once_and_a_lost_one_is_noticed(photos, dest):
    job = Job.of(photos, dest, {"dry_run": True})
    begun, *tasks = steps.begin(job, 2)
    listed = [steps.list_parts(job, task)[0] for task in tasks * 2]
    assert steps.plan([begun, *listed])[0].summary.found == 62
    with pytest.raises(shardkit.ShardkitError, match="lost a part"):
        steps.plan([begun, *listed[1 : len(tasks)]])


def test_a_run_whose_listing_another_commit_swept_away_says_so(photos, dest):
    job = Job.of(photos, dest, {})
    begun, *tasks = steps.begin(job, 1)
    listed = [steps.list_parts(job, task)[0] for task in tasks]
    run(lambda pipeline: pipeline | PackImages(photos, dest))
    assert "just committed" in str(steps.or_refusal(steps.plan, [begun, *listed]))


def test_rows_give_the_bytes_of_a_list_in_any_order_batching_and_window(
    photos, tmp_path, monkeypatch
):
    flat = [{"path": r["path"], "label": r["label"], "split": "train", **r["meta"]} for r in ROWS]
    (listed := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, flat)))
    local = shardkit.pack(listed, tmp_path / "local", image_root=photos, num_shards=3, workers=1)
    monkeypatch.setattr(transforms, "_ROWS_PER_BATCH", 7)
    summaries, _ = run(
        lambda pipeline: (
            pipeline
            | beam.Create(random.Random(0).sample(ROWS, len(ROWS)))
            | beam.Map(lambda row: TimestampedValue(row, row["meta"]["rank"]))
            | beam.WindowInto(FixedWindows(10))
            | PackRows(tmp_path / "rows", image_root=photos, num_shards=3)
        ),
        "--direct_runner_bundle_repeat=1",
    )
    assert_alike(replace(summaries[-1], warnings=local.warnings), local)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "gave no rows"), ([*ROWS, {"label": "cat"}], "has no 'path'"), (["a.jpg"], "a dict")],
)
def test_a_refusal_fails_the_pipeline_and_leaves_no_file(rows, message, photos, dest):
    with pytest.raises(shardkit.ShardkitError, match=message):
        pack_rows(rows, dest, photos)
    assert snapshot(dest) == {}


def test_other_rows_are_refused_against_unfinished_work(photos, dest, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(steps, "commit_stage", None)
        pack_rows(ROWS, dest, photos)
    with pytest.raises(shardkit.ShardkitError, match="the rows differ"):
        pack_rows(ROWS[1:], dest, photos)
    assert pack_rows(ROWS[::-1], dest, photos).packed == 48
    assert temporary(snapshot(dest)) == []


def test_rows_outlast_the_commit_of_an_earlier_run_that_this_one_finishes(
    photos, dest, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("shardkit.commit.protocol.CommitProtocol.publish", None)
        pack_rows(ROWS[:40], dest, photos)
    assert (
        steps.rows_version(Job((), str(dest), PackRows(dest, image_root=photos)._job.options)) == 2
    )
    summary = pack_rows(ROWS, dest, photos, append=True, restart=True)
    assert (summary.version, summary.packed) == (2, 8)
    assert temporary(snapshot(dest)) == []


def test_each_transform_says_what_it_is_applied_to(photos, dest):
    with pytest.raises(shardkit.UsageError, match="PackRows takes rows"):
        run(lambda pipeline: pipeline | beam.Create([1]) | PackImages(photos, dest))
    with pytest.raises(shardkit.UsageError, match="bounded PCollection"):
        run(lambda pipeline: pipeline | PackRows(dest, image_root=photos))
