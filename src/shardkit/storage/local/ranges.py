"""Reading parts of large local files, with the page cache filled ahead of the reader."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain, groupby
from operator import itemgetter
from typing import TypeVar

from shardkit.errors import StorageError
from shardkit.storage.local.files import OpenFile
from shardkit.storage.machine import reuse_freed_memory
from shardkit.storage.store import Range, Span
from shardkit.storage.threads import bundles, map_ahead

_GROUP_BYTES = 16 << 20
_GROUP_RANGES = 256
_COPIED_BYTES = 10 << 20
LONG_RANGE = 256 << 10


Opener = Callable[[str], OpenFile]
R = TypeVar("R")


def read_ahead(
    finish: Callable[[Span, bytes], R], open_file: Opener, asked: Iterable[Span], ahead: int
) -> Generator[R]:
    """Two threads fill the page cache far ahead, and the ranges are then copied from it."""
    reuse_freed_memory()
    opened = lru_cache(maxsize=32)(open_file)
    groups = map_ahead(
        partial(_prefetched, opened),
        bundles(asked, itemgetter(2), min(_GROUP_BYTES, ahead // 4), _GROUP_RANGES),
        threads=2,
        budget=ahead,
        cost=lambda group: max(_bytes(group), LONG_RANGE),
    )

    def read(span: Span) -> R:
        return finish(span, opened(span[0]).read(span[1], span[2]))

    with closing(groups):
        for are_short, stretch in groupby(groups, lambda its: _bytes(its) < LONG_RANGE * len(its)):
            spans = chain.from_iterable(stretch)
            # Another thread would spend longer on getting the GIL than on copying a short range.
            yield from map(read, spans) if are_short else _in_threads(read, spans, ahead)


def _in_threads(read: Callable[[Span], R], spans: Iterable[Span], ahead: int) -> Generator[R]:
    """Copy just ahead of the caller, who then finds the bytes in the CPU's cache."""
    near = min(_COPIED_BYTES, ahead // 4)
    copies = map_ahead(
        partial(_copied, read),
        bundles(spans, itemgetter(2), near // 8, _GROUP_RANGES),
        threads=2,
        budget=near,
        cost=lambda run: max(_bytes(run), near // 8, 1),
    )
    with closing(copies):
        for reads, fault in copies:
            yield from reads
            if fault:
                raise fault


def _bytes(ranges: list[Span]) -> int:
    return sum(one[2] for one in ranges)


def _copied(read: Callable[[Span], R], run: list[Span]) -> tuple[list[R], StorageError | None]:
    """Return the reads up to the first that fails, and its fault, to be raised in its turn."""
    reads = []
    try:
        for one in run:
            reads.append(read(one))
    except StorageError as fault:
        return reads, fault
    return reads, None


def _joined(group: list[Span]) -> list[Range]:
    """Join ranges that follow each other in a file."""
    spans: list[Range] = []
    for name, start, length in (one[:3] for one in group):
        if spans and spans[-1][0] == name and spans[-1][1] + spans[-1][2] == start:
            spans[-1] = name, spans[-1][1], spans[-1][2] + length
        else:
            spans.append((name, start, length))
    return spans


def _prefetched(opened: Opener, group: list[Span]) -> list[Span]:
    if sys.platform == "linux":
        # Any fault is met again by the read itself, in its turn.
        with suppress(OSError, StorageError):
            for name, start, length in _joined(group):
                _prefetch(opened(name), start, length)
    return group


def _prefetch(file: OpenFile, start: int, length: int) -> None:
    if length >= LONG_RANGE and hasattr(os, "sendfile"):
        if not is_known_cached(file, start + length // 2):
            # This copies nothing, and costs less CPU than WILLNEED on long spans.
            with open(os.devnull, "wb", 0) as nowhere:
                os.sendfile(nowhere.fileno(), file.descriptor, start, length)
    elif hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.descriptor, start, length, os.POSIX_FADV_WILLNEED)


def is_known_cached(file: OpenFile, at: int) -> bool:
    # A Python that was built against an old C library, as conda-forge's is, cannot ask.
    with suppress(OSError, AttributeError, NotImplementedError):
        return os.preadv(file.descriptor, [bytearray(1)], at, os.RWF_NOWAIT) == 1
    return False
