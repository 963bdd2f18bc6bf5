"""The states of a commit, and unfinished work that release 1.0.0 left in two of them."""

import json
import os
import shutil
from pathlib import Path

import pytest

import shardkit
from shardkit import images
from shardkit.commit.protocol import CommitProtocol, State
from shardkit.stages.write import write_shard, write_tasks
from shardkit.storage import Access, open_store
from tests.support import inline
from tests.support.sources import class_names, snapshot, write_tree

# Four images in two shards, with the source's path replaced by $SOURCE. Never written again.
UNFINISHED = Path(__file__).parents[1] / "golden/unfinished-1.0.0"


def state(dest):
    """Return the state of commit 1, and check that asking changes nothing."""
    before = snapshot(dest)
    found = CommitProtocol(open_store(dest, Access())).claim_on(1).state
    assert snapshot(dest) == before
    return found


def test_a_commit_passes_through_the_states_of_the_table(source, dest, monkeypatch):
    write_tree(source, class_names(2))
    assert state(dest) is State.UNCLAIMED
    protocol, run = CommitProtocol(open_store(dest, Access())), inline.planned(source, dest)
    write_shard(*write_tasks(run))
    assert state(dest) is State.WRITING
    work = snapshot(dest)
    assert protocol.abort(run.plan)
    write_tree(dest, work)  # as if killed before it deleted any
    assert state(dest) is State.ABORTED

    run = inline.planned(source, dest)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(CommitProtocol, "publish", None)
        inline.finished(run)
    assert not protocol.abort(run.plan)
    assert state(dest) is State.DECIDED
    protocol.publish(run.plan)
    assert state(dest) is State.PUBLISHED
    assert inline.work_files(snapshot(dest)) == []


def test_a_plan_whose_work_was_deleted_by_hand_is_aborted(source, dest):
    write_tree(source, class_names(2))
    run = inline.planned(source, dest)
    (late,) = write_tasks(run)
    shutil.rmtree(dest / ".shardkit" / run.plan)
    assert state(dest) is State.ABORTED
    assert inline.pack(source, dest).packed == 2
    assert write_shard(late) is None


@pytest.mark.parametrize(
    ("left", "tasks", "restart"),
    [(State.WRITING, [1], False), (State.DECIDED, [], False), (State.DECIDED, [], True)],
)
def test_unfinished_work_of_release_1_0_0_is_resumed(
    source, dest, tmp_path, monkeypatch, left, tasks, restart
):
    shutil.copytree(UNFINISHED / "source", source)
    for image in source.glob("*/*"):
        os.utime(image, (1_700_000_000, 1_700_000_000))
    shutil.copytree(UNFINISHED / left.name.lower(), dest)
    for file in dest.glob(".shardkit/*/*.json"):
        file.write_text(file.read_text().replace('"$SOURCE"', json.dumps(str(source))))
    # The libraries are those of that day. Only shardkit is newer.
    libraries = {"pillow": "13.0.0", "simplejpeg": "1.9.0"}
    monkeypatch.setattr(images, "codec_versions", lambda: libraries)
    (plan,) = (file.parent.name for file in dest.glob(".shardkit/*/plan.json"))
    assert state(dest) is left

    run = inline.planned(source, dest, num_shards=2, restart=restart)
    assert [task.number for task in write_tasks(run)] == tasks
    inline.finished(run)
    assert json.loads((dest / "manifest.json").read_text())["commits"][0]["plan"] == plan
    inline.pack(source, tmp_path / "fresh", num_shards=2)
    assert snapshot(dest, "train-*") == snapshot(tmp_path / "fresh", "train-*")
    assert shardkit.verify(dest).ok
    assert inline.work_files(snapshot(dest)) == []
