"""Writing and verifying whole shards past the page cache, where the file system allows that.

Such transfers need aligned memory, so each open file has a ring of a few aligned blocks. A writer
fills one block while a thread sends those before it to the device.
"""

from __future__ import annotations

import errno
import fcntl
import io
import mmap
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

BLOCK_BYTES = 2 << 20  # one huge page, which the device takes as one request
RING_BLOCKS = 4
_SYNC_BYTES = 12 << 20

# Fresh memory costs a page fault for each part touched, so closed files pass theirs on.
_spare_rings: deque[memoryview] = deque(maxlen=4)


class DirectFile(io.FileIO):
    """A file with `ring`: aligned memory for its reads and writes, its own until it closes."""

    ring = memoryview(b"")

    def __init__(self, path: str, mode: str) -> None:
        super().__init__(path, mode)
        self.ring = _take_ring()
        self.set_direct(True)

    def set_direct(self, wanted: bool) -> None:
        self.is_direct = False
        if hasattr(os, "O_DIRECT"):  # macOS has none
            with suppress(OSError):
                fcntl.fcntl(self, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
                self.is_direct = wanted

    def read_block(self) -> memoryview:
        """Return the next bytes, valid until the next call. There are none at the end."""
        block = self.ring[:BLOCK_BYTES]
        return block[: self._transfer(lambda: os.readv(self.fileno(), [block]))]

    def write_all(self, block: memoryview) -> None:
        while block:
            block = block[self._transfer(partial(os.write, self.fileno(), block)) :]

    def close(self) -> None:
        if ring := self.ring:
            self.ring = memoryview(b"")
            _spare_rings.append(ring)
        super().close()

    def _transfer(self, call: Callable[[], int]) -> int:
        try:
            return call()
        except OSError as error:
            # A file system can take the flag and refuse the call, also after a short one.
            if not self.is_direct or error.errno != errno.EINVAL:
                raise
        self.set_direct(False)
        return call()


def _take_ring() -> memoryview:
    with suppress(IndexError):
        return _spare_rings.pop()
    memory = mmap.mmap(-1, RING_BLOCKS * BLOCK_BYTES, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class BlockWriter:
    """Writes whole blocks in order from a thread, past the page cache where that is allowed.

    That takes a tenth of the CPU of cached writes, leaves little for fsync to wait for, and does
    not push the source out of the cache. A failed write is raised by a later call.
    """

    def __init__(self, path: str) -> None:
        self._size = self._synced = 0
        self._pending: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardkit")
        self._file = DirectFile(path, "x")

    def write(self, data: bytes) -> None:
        rest, ring = memoryview(data), self._file.ring
        while rest:
            start = self._size % len(ring)
            part = rest[: BLOCK_BYTES - start % BLOCK_BYTES]
            end, rest = start + len(part), rest[len(part) :]
            ring[start:end] = part
            self._size += len(part)
            if end % BLOCK_BYTES == 0:
                block = ring[end - BLOCK_BYTES : end]
                self._pending.append(self._thread.submit(self._store_block, block, self._size))
                if len(self._pending) == RING_BLOCKS:  # the next block to fill is the oldest
                    self._pending.popleft().result()

    def finish(self) -> None:
        """Make all that was written durable."""
        while self._pending:
            self._pending.popleft().result()
        self._file.set_direct(False)  # the last bytes are no whole block
        end = self._size % len(self._file.ring)
        self._store(self._file.ring[end - end % BLOCK_BYTES : end])
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._file.close()

    def _store_block(self, block: memoryview, end: int) -> None:
        self._store(block)
        # With time to spare, flush the device's cache too, or the caller would wait for it at last.
        if end - self._synced >= _SYNC_BYTES and self._size - end < BLOCK_BYTES:
            os.fsync(self._file.fileno())
            self._synced = end

    def _store(self, block: memoryview) -> None:
        self._file.write_all(block)
        if not self._file.is_direct and self._size > BLOCK_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # starts the device on new pages, and frees the written ones
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
