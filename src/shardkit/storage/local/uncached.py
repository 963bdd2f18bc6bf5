"""Reading a loader's blocks past the page cache, for as long as the disk proves fast.

On a fast disk, filling the page cache takes more CPU than all the rest of a read, and reading from
the disk again takes no more than reading from the cache. So blocks that are not cached are read
with O_DIRECT. On a slow disk the cache is worth far more than it costs. Once the disk is seen to be
slow, or refuses such reads, the rest of the loop goes the usual way (`ranges`), as does a loop that
begins with a cached or a short block.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import lru_cache, partial
from time import perf_counter

from google_crc32c import extend

from shardkit.errors import StorageError
from shardkit.storage.local.files import OpenFile
from shardkit.storage.local.ranges import LONG_RANGE, Opener, is_known_cached
from shardkit.storage.store import Excerpt, Parts
from shardkit.storage.threads import map_ahead
from shardkit.storage.traffic import Traffic

FAST_BYTES_A_SECOND = 700e6
GRACE_SECONDS = 0.5  # so that a fast disk is not given up for one slow start

_THREADS = 4
_MOST_BUFFERS = 10
_BUFFER_BYTES = 4 << 20
_ALIGNMENT = 4096
_OPEN_FILES = 32  # a window has as many blocks


class UncachedReader:
    """For one loop."""

    def __init__(self, open_file: Opener, traffic: Traffic | None) -> None:
        self._traffic = traffic
        self._opened = lru_cache(maxsize=_OPEN_FILES)(partial(_open_for_probing, open_file))
        self._opened_directly = lru_cache(maxsize=_OPEN_FILES)(partial(_open_directly, open_file))
        self._buffers: list[mmap.mmap] = []
        self._lock = threading.Lock()
        self._refused = False
        self._bytes = self._in_flight = 0
        self._busy_seconds = self._last_change = 0.0

    def suits(self, excerpt: Excerpt) -> bool:
        """Whether a range is long, fits a buffer, and is not in the cache already."""
        with suppress(StorageError):  # the usual read will raise it in its turn
            return (
                hasattr(os, "O_DIRECT")
                and hasattr(os, "preadv")
                and LONG_RANGE <= excerpt.length <= _BUFFER_BYTES - 2 * _ALIGNMENT
                and not is_known_cached(
                    self._opened(excerpt.name), excerpt.start + excerpt.length // 2
                )
            )
        return False

    def read_while_fast(self, excerpts: Iterator[Excerpt], ahead: int) -> Generator[Parts]:
        """Yield the parts of the first excerpts, and leave the others in the iterator."""

        def while_fast() -> Iterator[tuple[Excerpt, bool]]:
            while self._is_fast() and (excerpt := next(excerpts, None)):
                yield excerpt, self.suits(excerpt)

        # The threads go straight from one read to the next. If they also asked `suits` or cut, they
        # would queue for the GIL while the disk stood idle.
        reads = map_ahead(
            self._read,
            while_fast(),
            threads=_THREADS,
            budget=min(_MOST_BUFFERS, ahead // _BUFFER_BYTES),
        )
        with closing(reads):
            for excerpt, data in reads:
                yield excerpt.cut(data) if isinstance(data, bytes) else self._cut(excerpt, data)

    def _is_fast(self) -> bool:
        allowed = GRACE_SECONDS + self._bytes / FAST_BYTES_A_SECOND
        return not self._refused and self._busy_seconds <= allowed

    def _read(self, asked: tuple[Excerpt, bool]) -> tuple[Excerpt, bytes | mmap.mmap]:
        excerpt, suits = asked
        if suits and self._is_fast():
            try:
                if buffer := self._read_directly(excerpt):
                    return excerpt, buffer
            except OSError:
                self._refused = True
        return excerpt, self._read_as_usual(excerpt)

    def _read_as_usual(self, excerpt: Excerpt) -> bytes:
        return self._opened(excerpt.name).read(excerpt.start, excerpt.length)

    def _read_directly(self, excerpt: Excerpt) -> mmap.mmap | None:
        """Return the aligned blocks that hold the range, or None if the file ends too soon."""
        lead = excerpt.start % _ALIGNMENT
        end = lead + excerpt.length
        file, buffer = self._opened_directly(excerpt.name), self._take_buffer()
        blocks = memoryview(buffer)[: end + -end % _ALIGNMENT]
        self._note(+1, 0)
        try:
            got = os.preadv(file.descriptor, [blocks], excerpt.start - lead)
        finally:
            self._note(-1, excerpt.length)
        if self._traffic:
            self._traffic.add(bytes=excerpt.length, requests=1)
        return buffer if got >= end else None

    def _cut(self, excerpt: Excerpt, buffer: mmap.mmap) -> Parts:
        lead = excerpt.start % _ALIGNMENT
        data = memoryview(buffer)[lead : lead + excerpt.length]
        if extend(excerpt.crc_before, data) == excerpt.crc_after:
            base, pairs = excerpt.start - lead, zip(excerpt.offsets, excerpt.sizes, strict=True)
            parts = Parts([buffer[(first := at - base) : first + size] for at, size in pairs], None)
        else:  # damaged, or a range that has no checksum of its own
            parts = excerpt.cut(bytes(data))
        self._buffers.append(buffer)
        return parts

    def _take_buffer(self) -> mmap.mmap:
        with suppress(IndexError):
            return self._buffers.pop()
        buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError, AttributeError):  # a huge page goes to the device as one request
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer

    def _note(self, reads: int, finished_bytes: int) -> None:
        """Count the time in which any read was in flight, and not the time that the loop idled."""
        with self._lock:
            now = perf_counter()
            if self._in_flight:
                self._busy_seconds += now - self._last_change
            self._in_flight += reads
            self._bytes += finished_bytes
            self._last_change = now


def _open_for_probing(open_file: Opener, name: str) -> OpenFile:
    """Asking whether a page is cached starts a read of it. This keeps that read to the one page."""
    file = open_file(name)
    with suppress(OSError, AttributeError):
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return file


def _open_directly(open_file: Opener, name: str) -> OpenFile:
    file = open_file(name)
    fcntl.fcntl(file.descriptor, fcntl.F_SETFL, os.O_DIRECT)
    return file
