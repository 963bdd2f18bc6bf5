"""The stages run in this process: quick, and open to monkeypatching."""

import json
import subprocess
import sys

import shardkit
from shardkit.engines import stages
from shardkit.stages.job import Job


def planned(source, dest, **options):
    run = stages.begin(Job.of(source, dest, options))
    return stages.plan(run, (run.source.list_part(part) for part in stages.listing_parts(run, 2)))


def finished(run):
    for task in stages.write_tasks(run):
        stages.write_shard(task)
    return stages.commit(run)


def pack(source, dest, **options):
    return finished(planned(source, dest, **options))


def contents(dest, **options):
    """Return {split: {key: class name}}."""
    data = shardkit.open_dataset(dest, **options)
    return {
        name: {r.key: None if r.label is None else data.classes[r.label] for r in split}
        for name, split in data.items()
    }


def skipped(dest):
    lines = (dest / "skipped.jsonl").read_text().splitlines()
    return {row["key"]: row["reason"] for row in map(json.loads, lines)}


def work_files(names):
    """Return the names under .shardkit/ that a finished run should not leave."""
    lasting = tuple(f".shardkit/{n}" for n in ("lock", "claims/", "decisions/", "manifest-copy"))
    return [n for n in names if n.startswith(".shardkit/") and not n.startswith(lasting)]


def cli(*arguments, **options):
    command = [sys.executable, "-m", "shardkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
