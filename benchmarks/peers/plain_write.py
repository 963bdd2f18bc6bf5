"""The limit for any packer that syncs: as many bytes from memory to the disk, and nothing else."""

from __future__ import annotations

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import common

_BLOCK_BYTES = 2 << 20


def write(dest: str, size: int) -> dict[str, float]:
    block = mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(_BLOCK_BYTES))
    files = max(1, round(size / common.SHARD_BYTES))

    def one(number: int) -> None:
        descriptor = os.open(f"{dest}/{number}", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for _ in range(number, size // _BLOCK_BYTES, files):
            os.write(descriptor, block)
        os.fsync(descriptor)
        os.close(descriptor)

    started = time.perf_counter()
    with ThreadPoolExecutor(common.PROCESSES) as pool:
        list(pool.map(one, range(files)))
    return {"seconds": time.perf_counter() - started}
