"""A file that a command writes for the user is whole, or is as it was."""

import os
import resource
from contextlib import contextmanager

import pytest

import shardkit
from shardkit.storage import Access
from shardkit.upkeep.outputs import write_output
from tests.support.inline import pack
from tests.support.sources import jpeg, snapshot, write_tree


@contextmanager
def room_for(size):
    """As on a full disk, a write fails once a part of the file is stored."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "write",
    [
        lambda dest, out: shardkit.report(dest, out / "old"),
        lambda dest, out: shardkit.audit(dest, write_exclude=out / "old"),
        lambda dest, out: shardkit.audit(dest, write_exclude=out / "new"),
        shardkit.unpack,
    ],
)
def test_a_full_disk_leaves_no_part_of_a_file(source, dest, tmp_path, write):
    write_tree(source, {"a.jpg": jpeg(), "b.jpg": jpeg()})
    pack(source, dest)
    write(dest, tmp_path / "with room")  # first, since the limit would also cut imports' caches
    before = write_tree(out := tmp_path / "out", {"old": b"from last week"})
    with pytest.raises(shardkit.StorageError, match="Cannot write"), room_for(20):
        write(dest, out)
    assert snapshot(out) == before


def test_a_link_and_the_permissions_of_the_old_file_stay(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    write_output(str(link), [b"new"], Access())
    assert (link.is_symlink(), file.read_bytes()) == (True, b"new")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced():
    ours, theirs = os.pipe()
    with open(ours, "rb") as reader:
        write_output(f"/dev/fd/{theirs}", [b"a", b"b"], Access())
        os.close(theirs)
        assert reader.read() == b"ab"
