"""Dropping some files from the page cache, without root, and checking that they went."""

from __future__ import annotations

import mmap
import os
import random
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardkit.bench.raw_files import File

_PROBES = 24
_PROBE_SECONDS = 0.05  # on a spinning disk, fewer probes
_PAUSES = (0.02, 0.1, 0.4)


class Evictor:
    """Use one for each file system: once waiting has not helped there, it waits no more."""

    def __init__(self) -> None:
        self._pauses: Sequence[float] = _PAUSES
        self._random = random.Random(0)

    def evict(self, files: Sequence[File]) -> bool:
        """Drop these files' pages. Return whether reads of them are seen to reach the device."""
        if not hasattr(os, "posix_fadvise"):  # macOS has none
            return False
        for pause in (0, *self._pauses):
            # Pages that are not yet on disk stay, but asking starts their write.
            time.sleep(pause)
            for path, _ in files:
                with _opened(path) as descriptor:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            if self._all_gone(files):
                return True
        self._pauses = ()
        return False

    def _all_gone(self, files: Sequence[File]) -> bool:
        deadline = time.monotonic() + _PROBE_SECONDS
        for path, size in self._random.choices(files, k=_PROBES):
            if not _from_device(path, self._random.randrange(max(size, 1))):
                return False
            if time.monotonic() > deadline:
                break
        return True


def _from_device(path: bytes, offset: int) -> bool:
    """Read one page, see whether the kernel charged a block read for it, and drop it again.

    mincore would need no read, but it calls every page resident in a file of another user.
    """
    with _opened(path) as descriptor:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(descriptor, 1, offset - offset % mmap.PAGESIZE)
        after = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return after > before


@contextmanager
def _opened(path: bytes) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
