"""Streaming a new local file to the device, while the caller makes its next bytes."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

_BLOCK_BYTES = 2 << 20  # one huge page, which the device takes as one request
_BLOCKS = 4
_SYNC_BYTES = 12 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none

# Fresh memory costs a page fault for each part touched, so a shard's three files pass theirs on.
_spare_rings: deque[memoryview] = deque(maxlen=3)


class BlockWriter:
    """Writes whole blocks in order from a thread, past the page cache where that is allowed.

    That takes a tenth of the CPU of cached writes, leaves little for fsync to wait for, and does
    not push the source out of the cache. A failed write is raised by a later call.
    """

    def __init__(self, path: str) -> None:
        self._ring = _take_ring()
        self._size = self._synced = 0
        self._pending: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardkit")
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115
        self._direct = self._set_direct(True)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            start = self._size % len(self._ring)
            part = rest[: _BLOCK_BYTES - start % _BLOCK_BYTES]
            end, rest = start + len(part), rest[len(part) :]
            self._ring[start:end] = part
            self._size += len(part)
            if end % _BLOCK_BYTES == 0:
                block = self._ring[end - _BLOCK_BYTES : end]
                self._pending.append(self._thread.submit(self._store_block, block, self._size))
                if len(self._pending) == _BLOCKS:  # the next block to fill is the oldest
                    self._pending.popleft().result()

    def finish(self) -> None:
        """Make all that was written durable."""
        while self._pending:
            self._pending.popleft().result()
        if self._direct:  # the last bytes are no whole block
            self._direct = self._set_direct(False)
        end = self._size % len(self._ring)
        self._store(self._ring[end - end % _BLOCK_BYTES : end])
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        if ring := self._ring:
            self._ring = memoryview(b"")
            _spare_rings.append(ring)
        self._file.close()

    def _store_block(self, block: memoryview, end: int) -> None:
        self._store(block)
        # With time to spare, flush the device's cache too, or the caller would wait for it at last.
        if end - self._synced >= _SYNC_BYTES and self._size - end < _BLOCK_BYTES:
            os.fsync(self._file.fileno())
            self._synced = end

    def _store(self, block: memoryview) -> None:
        descriptor = self._file.fileno()
        while block:
            try:
                block = block[os.write(descriptor, block) :]
            except OSError as error:
                # A file system can take the flag and refuse the write, also after a short one.
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._direct = self._set_direct(False)
        if not self._direct and self._size > _BLOCK_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # starts the device on new pages, and frees the written ones
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _set_direct(self, wanted: bool) -> bool:
        """Return whether writes now bypass the page cache."""
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETFL, _DIRECT * wanted)
            return wanted and bool(_DIRECT)
        return False


def _take_ring() -> memoryview:
    with suppress(IndexError):
        return _spare_rings.pop()
    memory = mmap.mmap(-1, _BLOCKS * _BLOCK_BYTES, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
