"""What only a disk can do to us."""

import errno
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.errors import StorageError, UsageError
from shardkit.storage import Access, canonical, listing, open_store, relative_to
from shardkit.storage.store import escape_name, unescape_name
from tests.support.sources import write_tree
from tests.support.stores import listed, write


@pytest.fixture
def disk(tmp_path):
    return open_store(tmp_path, Access())


def problems(store, folder="", parts=3):
    return {name: row["problem"] for name, row in listed(store, folder, parts).items()}


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("parts", [1, 4])
def test_links_are_followed_but_never_round_a_loop(disk, tmp_path, parts):
    write_tree(tmp_path, {"in/cat/1": b"x", "elsewhere/2": b"x"})
    links = {"cat/up": "..", "top": "..", "dog": "../elsewhere", "none": "gone", "self": "self"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert problems(disk, "in", parts) == {
        "in/cat/1": None,
        "in/dog/2": None,
        "in/cat/up": listing.LINK_LOOP,
        "in/top": listing.LINK_LOOP,
        "in/none": listing.DANGLING_LINK,
        "in/self": listing.DANGLING_LINK,
    }


def test_deleting_a_tree_follows_no_link(disk, tmp_path):
    write_tree(tmp_path, {"work/a": b"x", "photos/1": b"x"})
    for name in ("work/link", "link"):
        (tmp_path / name).symlink_to(tmp_path / "photos")
    disk.delete_tree("work")
    with pytest.raises(StorageError, match="is a link"):
        disk.delete_tree("link")
    assert (disk.children(), disk.children("photos")) == (["link/", "photos/"], ["1"])


def test_a_fifo_is_reported_and_never_waited_for(disk, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    assert problems(disk) == {"pipe.jpg": listing.SPECIAL_FILE}
    assert disk.stat("pipe.jpg") is None
    assert [why.reason for why in disk.fetch([("pipe.jpg", 3, 0)])] == ["changed"]


def test_a_fifo_with_a_silent_writer_in_a_files_place_counts_as_changed(disk, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with open(tmp_path / "pipe.jpg", "r+b", buffering=0):
        assert [why.reason for why in disk.fetch([("pipe.jpg", 3, 0)])] == ["changed"]


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS takes only UTF-8 names")
def test_names_that_are_not_utf8_are_listed_and_fetched(disk, tmp_path):
    write_tree(tmp_path, {os.fsdecode(b"caf\xe9/\xff.jpg"): b"abc"})
    assert list(listed(disk)) == [name := r"caf\xe9/\xff.jpg"]
    assert list(disk.fetch([(name, 3, 0)])) == [b"abc"]


@given(st.lists(st.sampled_from([b"\\", b"x", b"5c", b"e9", b"\xe9", b"\xc3\xa9", b"\\x"])))
def test_escaping_is_reversible(pieces):
    assert unescape_name(escape_name(raw := b"".join(pieces))) == raw


@pytest.mark.parametrize("pattern", ["{}", "train/cat/{}", "a/b/c/d/e/{}", "{}/photo"])
def test_stripes_share_a_wide_folder_and_cover_it_once(disk, tmp_path, pattern):
    files = write_tree(tmp_path, {pattern.format(number): b"" for number in range(200)})
    assert sorted(listed(disk, parts=4)) == sorted(files)
    if pattern.count("/") < 4:
        rows = [sum(map(len, disk.scan(part))) for part in disk.scan_parts("", 4)]
        assert max(rows) < 100


def test_slow_files_are_read_in_threads_and_still_come_in_order(disk, tmp_path, monkeypatch):
    files = write_tree(tmp_path, {str(number): b"%03d" % number for number in range(400)})
    monkeypatch.setattr("time.perf_counter", iter(range(10**6)).__next__)
    assert list(disk.fetch((name, 3, 0) for name in files)) == list(files.values())


def test_writing_needs_no_hard_links(disk, monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    disk.create("a", b"one")
    disk.replace("a", b"two", disk.read_versioned("a")[1])
    disk.move([("a", "b")])
    assert disk.read("b") == b"two"


def test_a_full_disk_says_so_and_publishes_nothing(disk, monkeypatch):
    disk.create("first", b"")
    monkeypatch.setattr(os, "fsync", fail_with(errno.ENOSPC))
    for attempt in (disk.create, lambda name, data: write(disk, name, data)):
        with pytest.raises(StorageError, match="disk is full"):
            attempt("a", b"data")
        assert disk.stat("a") is None


def test_a_failing_disk_is_an_error_and_never_a_skip(disk, monkeypatch):
    disk.create("a", b"abc")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output error"):
        patch.setattr(os, "read", fail_with(errno.EIO))
        list(disk.fetch([("a", 3, 0)]))


@pytest.mark.parametrize("location", ["", "s3://bucket", "gs:/bucket", "gs://", "gs:///x"])
def test_other_locations_are_wrong_usage(location):
    with pytest.raises(UsageError):
        canonical(location)


def test_a_longer_name_is_not_inside_a_root():
    assert relative_to("gs://b/cats/1", "gs://b/cat") is None
    assert relative_to("gs://b/cat/1", "gs://b/cat") == "1"
