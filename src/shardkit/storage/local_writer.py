"""Streaming a new local file to the device, while the caller makes its next bytes."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from shardkit.storage.local_direct import BLOCK_BYTES, RING_BLOCKS, DirectFile

_SYNC_BYTES = 12 << 20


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
