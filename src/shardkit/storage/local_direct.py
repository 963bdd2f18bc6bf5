"""Moving blocks between memory and the device past the page cache, where that is allowed."""

from __future__ import annotations

import errno
import fcntl
import io
import mmap
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

BLOCK_BYTES = 2 << 20  # one huge page, which the device takes as one request
RING_BLOCKS = 4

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
