"""A pack and an append, interrupted at every primitive of storage, on both stores."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import shardkit
from shardkit.commit.protocol import CommitProtocol, State
from shardkit.errors import NotFound, StorageError
from shardkit.stages.commit import commit
from shardkit.stages.write import write_shard, write_tasks
from shardkit.storage import Access, open_store
from tests.support import inline
from tests.support.sources import class_names, snapshot, write_tree
from tests.support.stores import Faults, Killed

OPTIONS = {"num_shards": 2, "check": "header"}


class Place:
    """A destination on either store that can be put back to an earlier state."""

    def __init__(self, url, server=None):
        self.url, self.server, self.store = str(url), server, open_store(url, Access())

    def files(self):
        if self.server:
            names = self.server.names("bucket")
            return {n.removeprefix("dest/"): self.server.get("bucket", n) for n in names}
        return {name: self.store.read(name) for name in self.store.files("")}

    def restore(self, files):
        if self.server:
            for name in self.server.names("bucket"):
                self.server.delete("bucket", name)
            for name, data in files.items():
                self.server.put("bucket", f"dest/{name}", data)
        else:
            shutil.rmtree(self.url, ignore_errors=True)
            write_tree(Path(self.url), files)

    def records(self):
        try:
            return list(shardkit.open_dataset(self.url)["train"])
        except NotFound:
            return None


@pytest.fixture(params=["local", "cloud"])
def place(request, dest):
    if request.param == "local":
        return Place(dest)
    return Place("gs://bucket/dest", request.getfixturevalue("gcs"))


@pytest.fixture
def no_fsync(monkeypatch):
    """These faults lose nothing that was written, and syncing would take most of their time."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


def comparable(files):
    """Leave out what holds random ids."""
    return {
        n: d for n, d in files.items() if n != "manifest.json" and not n.startswith(".shardkit")
    }


@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize("append", [False, True], ids=["pack", "append"])
@pytest.mark.parametrize("mode", ["killed", "write fails", "reply lost", "read fails"])
@pytest.mark.slow
def test_readers_see_old_or_new_and_a_rerun_gives_the_reference(source, place, mode, append):
    write_tree(source, class_names(4))
    if append:
        inline.pack(source, place.url, **OPTIONS)
        write_tree(source, class_names(4, ["ant", "cat"], prefix="new"))
    write_tree(source, {"cat/empty.jpg": b""})
    start, old = place.files(), place.records()
    inline.pack(source, place.url, append=append, **OPTIONS)
    reference, new = comparable(place.files()), place.records()

    for step in count():
        place.restore(start)
        with pytest.MonkeyPatch.context() as patch, suppress(Killed, StorageError):
            faults = Faults(patch, type(place.store), mode, step, copying=mode == "killed")
            inline.pack(source, place.url, append=append, **OPTIONS)
        if not faults.struck:
            break
        assert place.records() in (old, new), step
        visible = {n: d for n, d in place.files().items() if n.startswith("train-")}
        assert visible.items() <= reference.items(), step
        if visible.keys() - start.keys():
            state = CommitProtocol(place.store).claim_on(1 + append).state
            assert state in (State.DECIDED, State.PUBLISHED), step

        inline.pack(source, place.url, append=append, **OPTIONS)
        after = place.files()
        assert comparable(after) == reference, step
        assert (place.records(), inline.work_files(after)) == (new, []), step
    assert step > 15


def test_a_task_or_commit_that_wakes_after_restart_changes_nothing(source, place, monkeypatch):
    write_tree(source, class_names(4))
    stale = inline.planned(source, place.url, **OPTIONS)
    first, second = write_tasks(stale)
    write_shard(first)
    state = {}

    def restart_meanwhile(_):
        if not state:
            inline.pack(source, place.url, restart=True, seed=1)
            state.update(place.files())

    assert write_shard(second, tick=restart_meanwhile) is None
    assert write_shard(second) is None
    with pytest.raises(shardkit.ShardkitError, match="discarded"):
        commit(stale)
    assert inline.work_files(place.files()) == []
    assert comparable(place.files()) == comparable(state)
    assert place.files()["manifest.json"] == state["manifest.json"]


@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize("rival", [{"restart": True, "seed": 1}, OPTIONS], ids=["restart", "same"])
def test_a_rival_before_any_write_leaves_one_whole_dataset(source, dest, rival):
    keys = sorted(write_tree(source, class_names(4)))

    class Rival(Faults):
        def _strike(self):
            self.struck = True
            inline.pack(source, dest, **rival)
            self.theirs = snapshot(dest, "*")

    for step in count():
        shutil.rmtree(dest, ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch, suppress(shardkit.ShardkitError):
            faults = Rival(patch, type(open_store(dest, Access())), "write fails", step)
            inline.pack(source, dest, **OPTIONS)
        if not faults.struck:
            break
        assert sorted(inline.contents(dest)["train"]) == keys, step
        assert snapshot(dest, "*") == getattr(faults, "theirs", snapshot(dest, "*")), step
        assert shardkit.verify(dest).ok, step
    assert step > 15


def test_a_task_that_runs_twice_at_once_yields_one_shard(source, place):
    write_tree(source, class_names(4))
    run = inline.planned(source, place.url)
    (task,) = write_tasks(run)
    winners = []
    slow = write_shard(task, tick=lambda _: winners.append(write_shard(task)))
    assert slow == winners[0]
    assert commit(run).packed == commit(run).packed == 4


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("append", [False, True], ids=["pack", "append"])
def test_a_move_that_copied_and_did_not_delete_is_finished(source, place, append, restart):
    write_tree(source, class_names(4))
    if append:
        inline.pack(source, place.url)
        write_tree(source, ["elk/new.jpg"])

    def copy_and_die(store, pairs, **_):
        for old, new in pairs:
            store.create(new, store.read(old))
        store.delete([old])  # and one copy is not even whole any more
        store.create(old, b"cut")
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(type(place.store), "move", copy_and_die)
        inline.pack(source, place.url, append=append)
    inline.pack(source, place.url, append=append, restart=restart)
    assert (len(place.records()), inline.work_files(place.files())) == (4 + append, [])
    assert shardkit.verify(place.url).ok


def test_a_shard_lost_before_the_commit_is_written_again(source, dest):
    write_tree(source, class_names(4))
    run = inline.planned(source, dest, **OPTIONS)
    for task in write_tasks(run):
        receipt = write_shard(task)
    os.truncate(dest / f"{receipt.stem}.tfrecord", 10)
    with pytest.raises(StorageError, match="1 of 2 shards are missing or incomplete"):
        commit(run)
    assert inline.pack(source, dest, **OPTIONS).packed == 4


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [("fsync", errno.ENOSPC, "disk is full"), ("read", errno.EIO, "Input/output error")],
)
def test_a_disk_error_fails_the_run_and_skips_no_image(source, dest, call, code, message):
    write_tree(source, class_names(4))
    run = inline.planned(source, dest)

    def fail(*_):
        raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match=message):
        patch.setattr(os, call, fail)
        inline.finished(run)
    assert inline.pack(source, dest).packed == 4


def test_files_are_synced_before_they_are_renamed_and_no_hard_link_is_made(
    source, dest, monkeypatch
):
    write_tree(source, class_names(4))
    synced, unsynced_folders, fsync, replace = set(), set(), os.fsync, os.replace

    def syncing(descriptor):
        synced.add(inode := os.fstat(descriptor).st_ino)
        unsynced_folders.discard(inode)
        fsync(descriptor)

    def renaming(old, new):
        assert os.stat(old).st_ino in synced
        assert not (new.endswith("manifest.json") and unsynced_folders)
        unsynced_folders.add(os.stat(os.path.dirname(new)).st_ino)
        replace(old, new)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", renaming)
    monkeypatch.delattr(os, "link")
    assert inline.pack(source, dest).packed == 4
    assert not unsynced_folders
