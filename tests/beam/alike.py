"""Comparing what a pipeline made with what the local engine made."""

from dataclasses import replace
from pathlib import Path

from tests.support import inline
from tests.support.sources import snapshot

OPTIONS = {"num_shards": "train=6,val=2", "seed": 3}


def files_in(gcs, prefix):
    names = [name for name in gcs.names("bucket") if name.startswith(prefix + "/")]
    return {name[len(prefix) + 1 :]: gcs.get("bucket", name) for name in names}


def temporary(files):
    return inline.work_files(files)


def comparable(summary):
    return replace(summary, dest="", seconds=0, job_url=None)


def assert_alike(summary, reference, files=None):
    """The same summary, shards, indexes and skips, and no temporary file."""

    def content(found):
        return {n: d for n, d in found.items() if n.endswith((".tfrecord", ".idx", ".jsonl"))}

    files = files or snapshot(Path(summary.dest))
    assert comparable(summary) == comparable(reference)
    assert content(files) == content(snapshot(Path(reference.dest))) != {}
    assert temporary(files) == []
