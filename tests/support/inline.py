"""The stages run in this process: quick, and open to monkeypatching."""

import json
import subprocess
import sys

import shardkit
from shardkit.stages.begin import begin
from shardkit.stages.commit import commit
from shardkit.stages.job import Job
from shardkit.stages.plan import listing_parts, plan
from shardkit.stages.write import write_shard, write_tasks


def planned(source, dest, **options):
    run = begin(Job.of(source, dest, options))
    return plan(run, (run.source.list_part(part) for part in listing_parts(run, 2)))


def finished(run):
    for task in write_tasks(run):
        write_shard(task)
    return commit(run)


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
