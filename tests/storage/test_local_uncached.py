"""A loader's blocks are the same bytes whether they come past the page cache or through it."""

import errno
import os
from itertools import count

import pytest
from google_crc32c import value as crc32c

from shardkit.errors import NotFound
from shardkit.storage import Access, Excerpt, Traffic, open_store
from shardkit.storage.local import uncached

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs Linux")

LENGTH = 300_001  # so that no range begins or ends on a block of the device
DATA = os.urandom(8 * LENGTH)
STARTS = range(0, len(DATA), LENGTH)
EXCERPTS = [
    Excerpt("file", at, LENGTH, crc32c(DATA[:at]), crc32c(DATA[: at + LENGTH]), [at + 5], [9000])
    for at in STARTS
]
EXPECTED = [([DATA[at + 5 : at + 9005]], None) for at in STARTS]


@pytest.fixture
def store(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return open_store(tmp_path, Access()).metered(Traffic())


@pytest.fixture
def direct_reads(tmp_path, store, monkeypatch):
    """Make the file seem cold and the disk fast, and list where direct reads begin."""
    try:
        os.close(os.open(tmp_path / "file", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    reads, preadv = [], os.preadv
    monkeypatch.setattr(uncached, "is_known_cached", lambda *_: False)
    monkeypatch.setattr(uncached, "perf_counter", lambda: 0)

    def noted(descriptor, buffers, at, *flags):
        reads.extend([] if flags else [at])
        return preadv(descriptor, buffers, at, *flags)

    monkeypatch.setattr(os, "preadv", noted)
    return reads


def test_cold_blocks_on_a_fast_disk_go_past_the_cache(store, direct_reads, monkeypatch):
    monkeypatch.delattr(os, "pread")
    assert list(store.read_excerpts(EXCERPTS)) == EXPECTED
    assert (len(direct_reads), store.traffic.bytes) == (8, len(DATA))


def test_cached_blocks_come_from_the_cache(store, direct_reads, monkeypatch):
    monkeypatch.setattr(uncached, "is_known_cached", lambda *_: True)
    assert (list(store.read_excerpts(EXCERPTS)), direct_reads) == (EXPECTED, [])


def test_a_slow_disk_gets_the_cache_back(store, direct_reads, monkeypatch):
    monkeypatch.setattr(uncached, "perf_counter", count().__next__)
    assert (list(store.read_excerpts(EXCERPTS, ahead=1)), direct_reads) == (EXPECTED, [0])


def test_a_file_system_that_refuses_is_read_as_usual(store, direct_reads, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "preadv", refuse)
    assert list(store.read_excerpts(EXCERPTS)) == EXPECTED


def test_damage_and_a_missing_file_show_in_their_turn(store, direct_reads, tmp_path):
    damaged = bytearray(DATA[:-1])
    damaged[2 * LENGTH] ^= 1
    (tmp_path / "file").write_bytes(damaged)
    reads = store.read_excerpts([*EXCERPTS, EXCERPTS[0]._replace(name="gone")])
    assert [n for n in range(8) if next(reads).suspect] == [2, 7]
    with pytest.raises(NotFound):
        next(reads)


def test_a_range_without_a_checksum_is_read_once(store, direct_reads):
    unchecked = [excerpt._replace(crc_before=0, crc_after=0) for excerpt in EXCERPTS]
    assert [parts.contents for parts in store.read_excerpts(unchecked)] == [e[0] for e in EXPECTED]
    assert (len(direct_reads), store.traffic.bytes) == (8, len(DATA))
