"""Archives and rows of bytes on Beam give what the local engine makes of the folder."""

from pathlib import Path

import apache_beam as beam
import pytest

import shardkit
from shardkit.beam import PackImages, PackRows
from tests.beam.alike import OPTIONS, files_in, temporary
from tests.beam.test_transforms import run
from tests.support.containers import archived, tarred
from tests.support.sources import snapshot, write_tree


def shards(files):
    assert temporary(files) == []
    return {name: data for name, data in files.items() if name.endswith(".tfrecord")}


@pytest.fixture
def expected(reference):
    return shards(snapshot(Path(reference.dest)))


@pytest.fixture
def rows(photos):
    return [
        {"key": key, "image": data, "split": key.split("/")[0], "label": key.split("/")[1]}
        for key, data in snapshot(photos, "**/*.jpg").items()
    ]


def test_a_glob_of_compressed_tars_in_a_bucket(photos, gcs, expected):
    files = list(snapshot(photos).items())
    for n in range(2):
        gcs.put("bucket", f"in/{n}.tgz", tarred(files[n::2], "w:gz"))
    transform = PackImages("gs://bucket/in/*.tgz", "gs://bucket/out", **OPTIONS)
    run(lambda pipeline: pipeline | transform)
    assert shards(files_in(gcs, "out")) == expected


def test_rows_of_bytes_even_if_each_bundle_runs_twice(rows, dest, expected):
    transform = PackRows(dest, **OPTIONS)
    run(lambda p: p | beam.Create(rows) | transform, "--direct_runner_bundle_repeat=1")
    assert shards(snapshot(dest)) == expected


def test_an_iterable_of_rows_with_a_runner(rows, dest, expected):
    shardkit.pack(iter(rows), dest, runner="FnApiRunner", **OPTIONS)
    assert shards(snapshot(dest)) == expected


def test_rows_of_paths_in_a_zip(rows, photos, source, dest, expected):
    write_tree(source, {"a.zip": archived("a.zip", snapshot(photos))})
    paths = [{"path": row["key"], "split": row["split"], "label": row["label"]} for row in rows]
    transform = PackRows(dest, image_root=source / "a.zip", **OPTIONS)
    run(lambda pipeline: pipeline | beam.Create(paths) | transform)
    assert shards(snapshot(dest)) == expected
