"""Reading parts of large local files, with the page cache filled ahead of the reader."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

from shardkit.errors import StorageError
from shardkit.storage.base import Range
from shardkit.storage.excerpts import Excerpt, Parts
from shardkit.storage.local_errors import as_storage_error, storage_errors
from shardkit.storage.machine import reuse_freed_memory
from shardkit.storage.threads import bundles, map_ahead
from shardkit.storage.traffic import Traffic

_GROUP_BYTES = 16 << 20
_GROUP_RANGES = 256
_COPIED_BYTES = 10 << 20
_LONG_SPAN = 256 << 10


class OpenFile:
    """Closes when its last user drops it, so a cache can evict it while a thread still reads."""

    descriptor = -1

    def __init__(self, path: str, traffic: Traffic | None) -> None:
        self.path, self._traffic = path, traffic
        with storage_errors(path):
            self.descriptor = os.open(path, os.O_RDONLY)

    def read(self, start: int, length: int) -> bytes:
        try:
            data = os.pread(self.descriptor, length, start)
            while len(data) < length and (
                more := os.pread(self.descriptor, length - len(data), start + len(data))
            ):
                data += more
        except OSError as error:
            raise as_storage_error(error, self.path) from error
        if self._traffic:
            self._traffic.add(bytes=len(data), requests=1)
        return data

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class MeteredFile(io.FileIO):
    """Counts the reads that a BufferedReader makes of it."""

    def __init__(self, path: str, traffic: Traffic) -> None:
        super().__init__(path)
        self._traffic = traffic

    def readinto(self, buffer: Any) -> int:
        self._traffic.add(bytes=(count := super().readinto(buffer) or 0), requests=1)
        return count

    def readall(self) -> bytes:
        self._traffic.add(bytes=len(data := super().readall()), requests=1)
        return data


Opener = Callable[[str], OpenFile]
Asked = TypeVar("Asked", Range, Excerpt)
R = TypeVar("R")


def read_ranges(open_file: Opener, ranges: Iterable[Range], ahead: int) -> Generator[bytes]:
    return _read_ahead(lambda _, data: data, open_file, ranges, ahead)


def read_excerpts(open_file: Opener, excerpts: Iterable[Excerpt], ahead: int) -> Generator[Parts]:
    return _read_ahead(Excerpt.cut, open_file, excerpts, ahead)


def _read_ahead(
    finish: Callable[[Asked, bytes], R], open_file: Opener, asked: Iterable[Asked], ahead: int
) -> Generator[R]:
    """Two threads fill the page cache far ahead. Two copy from it just ahead of the caller, who
    then finds the bytes in the CPU's cache."""
    reuse_freed_memory()
    opened = lru_cache(maxsize=32)(open_file)
    groups = map_ahead(
        partial(_prefetched, opened),
        bundles(asked, itemgetter(2), min(_GROUP_BYTES, ahead // 4), _GROUP_RANGES),
        threads=2,
        budget=ahead,
        cost=lambda group: max(_bytes(group), _LONG_SPAN),
    )
    near = min(_COPIED_BYTES, ahead // 4)
    runs = bundles(chain.from_iterable(groups), itemgetter(2), near // 8, _GROUP_RANGES)
    copies = map_ahead(
        partial(_copied, finish, opened),
        runs,
        threads=2,
        budget=near,
        cost=lambda run: max(_bytes(run), near // 8, 1),
    )
    with closing(groups), closing(copies):
        for reads, fault in copies:
            yield from reads
            if fault:
                raise fault


def _bytes(ranges: list[Asked]) -> int:
    return sum(one[2] for one in ranges)


def _copied(
    finish: Callable[[Asked, bytes], R], opened: Opener, run: list[Asked]
) -> tuple[list[R], StorageError | None]:
    """Return the reads up to the first that fails, and its fault, to be raised in its turn."""
    reads = []
    try:
        for one in run:
            reads.append(finish(one, opened(one[0]).read(one[1], one[2])))
    except StorageError as fault:
        return reads, fault
    return reads, None


def _spans(group: list[Asked]) -> list[Range]:
    """Join ranges that follow each other in a file."""
    spans: list[Range] = []
    for name, start, length in (one[:3] for one in group):
        if spans and spans[-1][0] == name and spans[-1][1] + spans[-1][2] == start:
            spans[-1] = name, spans[-1][1], spans[-1][2] + length
        else:
            spans.append((name, start, length))
    return spans


def _prefetched(opened: Opener, group: list[Asked]) -> list[Asked]:
    if sys.platform == "linux":
        # Any fault is met again by the read itself, in its turn.
        with suppress(OSError, StorageError):
            for name, start, length in _spans(group):
                _prefetch(opened(name), start, length)
    return group


def _prefetch(file: OpenFile, start: int, length: int) -> None:
    if length >= _LONG_SPAN and hasattr(os, "sendfile"):
        if not _is_known_cached(file, start + length // 2):
            # This copies nothing, and costs less CPU than WILLNEED on long spans.
            with open(os.devnull, "wb", 0) as nowhere:
                os.sendfile(nowhere.fileno(), file.descriptor, start, length)
    elif hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.descriptor, start, length, os.POSIX_FADV_WILLNEED)


def _is_known_cached(file: OpenFile, at: int) -> bool:
    # A Python that was built against an old C library, as conda-forge's is, cannot ask.
    with suppress(OSError, AttributeError, NotImplementedError):
        return os.preadv(file.descriptor, [bytearray(1)], at, os.RWF_NOWAIT) == 1
    return False
