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
from shardkit.storage import Access, Store, open_store
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree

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


def stopped_after_one_move(source, dest, append):
    if append:
        write_tree(source, ["cat/first.jpg"])
        inline.pack(source, dest)
    write_tree(source, class_names(3))
    write_tree(source, {"cat/empty.jpg": b""})
    run, move = inline.planned(source, dest, append=append), Store.move
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Store, "move", lambda store, pairs, **_: (move(store, pairs[:1]), 1 / 0))
        inline.finished(run)
    return dest / ".shardkit" / run.plan


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("lost", ["attempts/*.idx", "../../*-0000N.tfrecord"])
def test_repair_finishes_a_decided_commit_that_has_lost_a_file(source, dest, append, lost):
    (file,) = stopped_after_one_move(source, dest, append).glob(lost.replace("N", f"{append:d}"))
    file.unlink()
    for restart in (False, True):
        with pytest.raises(shardkit.DamagedDataset, match=f"`shardkit repair {dest}`"):
            inline.pack(source, dest, append=append, restart=restart)
    result = shardkit.repair(dest)
    assert result.ok and not any("shardkit pack" in warning for warning in result.warnings)
    assert len(inline.contents(dest)["train"]) == 3 + append
    assert shardkit.verify(dest).ok
    assert inline.work_files(snapshot(dest)) == []
    write_tree(source, ["cat/last.jpg"])
    assert inline.pack(source, dest, append=True).packed == 1


@pytest.mark.parametrize("lost", ["outcome-*", "keys-*"])
def test_a_decided_commit_that_has_lost_its_own_record_can_be_given_up(source, dest, lost):
    work = stopped_after_one_move(source, dest, append=True)
    next(work.glob(lost)).unlink()
    with pytest.raises(shardkit.DamagedDataset, match=f"delete {work}"):
        inline.pack(source, dest, append=True)
    shutil.rmtree(work)
    for stray in shardkit.verify(dest).problems:
        (dest / stray.file).unlink()
    assert inline.pack(source, dest, append=True).packed == 3


def test_a_new_release_judges_skipped_images_again(source, dest, monkeypatch):
    write_tree(source, {"a.jpg": jpeg(1), "empty.jpg": b"", "text.jpg": b"no image"})
    with monkeypatch.context() as patch:
        patch.setattr(shardkit, "__version__", "1.0.0")
        inline.pack(source, dest)
    assert inline.pack(source, dest).status == "up_to_date"
    accepted = images.judge(jpeg(1), images.ImageRules())
    monkeypatch.setattr(images, "judge", lambda *_: accepted)
    with pytest.raises(shardkit.ShardkitError, match="skipped before and usable now"):
        inline.pack(source, dest)
