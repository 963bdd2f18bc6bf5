"""Files come out whole, whatever the file system makes of direct writes."""

import errno
import fcntl
import os
import random

import pytest

from shardkit.errors import StorageError
from shardkit.storage import Access, open_store

BLOCK = 2 << 20
SIZE = 5 * BLOCK + 1
DATA = random.Random(0).randbytes(SIZE)
DIRECT = getattr(os, "O_DIRECT", 0)


def written(folder, size=SIZE, piece=700_001):
    with open_store(folder, Access()).writer("file") as write:
        for start in range(0, size, piece):
            write(DATA[start : min(size, start + piece)])
    return (folder / "file").read_bytes()


@pytest.mark.parametrize("piece", [700_001, BLOCK, len(DATA)])
@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, len(DATA)])
def test_every_size_around_a_block_and_past_the_ring_is_written(tmp_path, size, piece):
    assert written(tmp_path, size, piece) == DATA[:size]


def test_a_file_system_may_refuse_the_flag(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert written(tmp_path) == DATA


def test_it_may_take_the_flag_and_refuse_the_write(tmp_path, monkeypatch):
    def cached_only(descriptor, data, write=os.write):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", cached_only)
    assert written(tmp_path) == DATA


def test_it_may_take_the_flag_and_refuse_the_read(tmp_path, monkeypatch):
    def readv(descriptor, buffers, real=os.readv):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, [buffers[0][:1_000_001]])

    (tmp_path / "file").write_bytes(DATA)
    monkeypatch.setattr(os, "readv", readv)
    assert b"".join(map(bytes, open_store(tmp_path, Access()).stream("file", SIZE))) == DATA


def test_short_writes_are_continued(tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:512_000]))
    assert written(tmp_path) == DATA


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_of_any_one_write_is_raised_and_leaves_no_file(tmp_path, monkeypatch, failing):
    calls = iter(range(100))

    def fail_once(descriptor, data, write=os.write):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", fail_once)
    with pytest.raises(StorageError, match="disk is full"):
        written(tmp_path)
    assert not (tmp_path / "file").exists()


def test_a_failed_early_sync_is_raised_though_the_last_one_would_pass(tmp_path, monkeypatch):
    # Linux reports a lost write to one fsync only.
    def fail_once(_):
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(StorageError, match="Input/output error"):  # noqa: SIM117
        with open_store(tmp_path, Access()).writer("file") as write:
            monkeypatch.setattr(os, "fsync", fail_once)
            monkeypatch.setattr("shardkit.storage.local.direct._SYNC_BYTES", BLOCK)
            write(DATA[:BLOCK])
    assert not (tmp_path / "file").exists()


def test_open_files_never_share_a_buffer_that_earlier_ones_left(tmp_path, monkeypatch):
    store = open_store(tmp_path, Access())
    with monkeypatch.context() as patch:  # a failure this late closes the file twice
        patch.setattr("shardkit.storage.local.store.sync_folder", lambda _: os.close(-1))
        with pytest.raises(StorageError):
            written(tmp_path, 10)
    with store.writer("a") as first, store.writer("b") as second:
        first(b"one")
        second(b"two")
    assert (store.read("a"), store.read("b")) == (b"one", b"two")
