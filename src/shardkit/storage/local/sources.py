"""The many small files of a source on local disk: listing them, and then reading them.

`divide` cuts a tree into parts that workers `scan` side by side. `fetch_files` reads listed files
in order, at the speed of the cache or of the device, and notices any that changed in between.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import pyarrow as pa

from shardkit.errors import StorageError
from shardkit.storage import listing
from shardkit.storage.store import Unavailable, Wanted, escape_name, unescape_name
from shardkit.storage.threads import bundles, map_ahead

_LISTED_ROWS = 16_384
_FEW_ENTRIES = 16
_MAX_DEPTH = 3
_MAX_STRIPES = 16  # every stripe reads all the names of its folder

_BATCH_FILES = 32
_BATCH_BYTES = 1 << 20
_THREADS = 8  # each holds a batch of files open
_CACHED_SECONDS = 80e-6
_SLOW_PROBES = 4  # in a row, after which threads take over for a while
_THREADED_BATCHES = 256
# Without O_NONBLOCK, opening a FIFO that took a file's place would wait for ever.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_CHANGED = Unavailable("changed", "the file changed after it was listed")

_Row = tuple[str, int, int, str | None]
_Identity = tuple[int, int]


class Part(NamedTuple):
    """The entries of `folder` whose names hash to `stripe`, and everything below them."""

    folder: bytes
    stripe: int
    stripes: int
    elsewhere: frozenset[bytes] = frozenset()  # subfolders that have parts of their own


def divide(root: bytes, folder: bytes, count: int, depth: int = 0) -> list[Part]:
    """Stripe the first wide folders, so that a flat tree divides as well as a deep one."""
    with os.scandir(os.path.join(root, folder)) as entries:
        first = list(islice(entries, _FEW_ENTRIES + 1))
    if len(first) > _FEW_ENTRIES or depth == _MAX_DEPTH:
        stripes = min(count, _MAX_STRIPES)
        return [Part(folder, stripe, stripes) for stripe in range(stripes)]
    below = sorted(
        entry.name
        for entry in first
        if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK)
    )
    parts = [Part(folder, 0, 1, frozenset(below))]
    for name in below:
        parts += divide(root, os.path.join(folder, name), count, depth + 1)
    return parts


def scan(root: bytes, part: Part) -> Iterator[pa.RecordBatch]:
    start = Path(os.fsdecode(os.path.join(root, part.folder)))
    above = {*start.parents, *start.resolve().parents}
    rows = _walk(root, part, frozenset(_identity(os.stat(folder)) for folder in above))
    while batch := list(islice(rows, _LISTED_ROWS)):
        yield pa.record_batch(list(zip(*batch, strict=True)), schema=listing.SCHEMA)


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def _walk(root: bytes, first: Part, ancestors: frozenset[_Identity]) -> Iterator[_Row]:
    stack = [(first, ancestors)]
    while stack:
        part, above = stack.pop()
        name = escape_name(part.folder)
        try:
            # Opened by way of ".", which also needs the right to look inside the folder.
            descriptor = os.open(os.path.join(root, part.folder, b"."), os.O_RDONLY)
        except PermissionError:
            yield name, 0, 0, listing.UNREADABLE_FOLDER
            continue
        try:
            here = _identity(os.fstat(descriptor))
            if here in above:
                yield name, 0, 0, listing.LINK_LOOP
                continue
            subfolders: list[bytes] = []
            yield from _files(root, part, descriptor, subfolders)
        finally:
            os.close(descriptor)
        above |= {here}
        stack += [(Part(os.path.join(part.folder, sub), 0, 1), above) for sub in subfolders]


def _files(root: bytes, part: Part, descriptor: int, subfolders: list[bytes]) -> Iterator[_Row]:
    """Yield the files of one folder, and add its folders to `subfolders`."""
    prefix = escape_name(part.folder) + "/" if part.folder else ""
    _, stripe, stripes, elsewhere = part
    with os.scandir(os.path.join(root, part.folder)) as entries:
        for entry in entries:
            raw = entry.name
            if stripes > 1 and crc32(raw) % stripes != stripe:
                continue
            try:
                status = os.stat(raw, dir_fd=descriptor)
            except OSError as error:
                yield prefix + escape_name(raw), 0, 0, _problem(error)
                continue
            if stat.S_ISREG(status.st_mode):
                yield prefix + escape_name(raw), status.st_size, status.st_mtime_ns, None
            elif not stat.S_ISDIR(status.st_mode):
                yield prefix + escape_name(raw), 0, 0, listing.SPECIAL_FILE
            elif raw not in elsewhere:
                subfolders.append(raw)


def _problem(error: OSError) -> str:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
        return listing.DANGLING_LINK
    if isinstance(error, PermissionError):
        return listing.UNREADABLE_FILE
    raise error


def fetch_files(root: str, wanted: Iterable[Wanted]) -> Generator[bytes | Unavailable]:
    """Read inline while files come from the cache, where threads only cost; else in threads."""
    prefix = os.fsencode(root) + b"/"
    batches = bundles(wanted, itemgetter(1), _BATCH_BYTES, _BATCH_FILES)
    slow = 0
    for batch in batches:
        # Timing a single file keeps a busy CPU from passing for a slow disk.
        started = time.perf_counter()
        first = _read_batch(prefix, batch[:1])
        slow = (
            slow + 1 if time.perf_counter() - started > _CACHED_SECONDS + batch[0][1] / 1e9 else 0
        )
        yield from first + _read_batch(prefix, batch[1:])
        if slow == _SLOW_PROBES:
            slow -= 1
            ahead = map_ahead(
                partial(_read_uncached, prefix),
                islice(batches, _THREADED_BATCHES),
                threads=_THREADS,
                budget=2 * _THREADS * _BATCH_BYTES,
                cost=lambda batch: max(_bytes(batch), _BATCH_BYTES),
            )
            with closing(ahead):
                for files in ahead:
                    yield from files


def _bytes(batch: list[Wanted]) -> int:
    return sum([size for _, size, _ in batch])


def _read_batch(prefix: bytes, batch: list[Wanted]) -> list[bytes | Unavailable]:
    return [_read(prefix + unescape_name(name), size, version) for name, size, version in batch]


def _read_uncached(prefix: bytes, batch: list[Wanted]) -> list[bytes | Unavailable]:
    """Ask the device for the whole batch before waiting for any of it, which halves the time."""
    paths = [prefix + unescape_name(name) for name, _, _ in batch]
    opened = map(_open_early, paths) if hasattr(os, "posix_fadvise") else [None] * len(paths)
    unread = iter(list(zip(paths, batch, opened, strict=True)))
    try:
        return [_read(path, size, version, early) for path, (_, size, version), early in unread]
    finally:
        for _, _, descriptor in unread:
            if descriptor is not None:
                os.close(descriptor)


def _open_early(path: bytes) -> int | None:
    descriptor = None
    with suppress(OSError):  # `_read` meets the fault again, and names it
        descriptor = os.open(path, _FLAGS)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
    return descriptor


def _read(path: bytes, size: int, version: int, early: int | None = None) -> bytes | Unavailable:
    try:
        descriptor = os.open(path, _FLAGS) if early is None else early
        try:
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            # Checked after the read, so that a write during it is seen too.
            now = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return Unavailable("missing", "the file was deleted after it was listed")
    except PermissionError:
        return Unavailable("unreadable", "permission denied")
    except OSError as error:
        if error.errno in (errno.EISDIR, errno.ELOOP):
            return _CHANGED
        if error.errno in (errno.EAGAIN, errno.ENXIO) and not os.path.isfile(path):
            return _CHANGED  # a FIFO or a socket has taken its place
        raise StorageError(
            f"Cannot read {os.fsdecode(path)}: {error.strerror}. Run the same command again once "
            "the disk is well: finished work is kept."
        ) from error
    same = now.st_size == len(data) == size and version in (now.st_mtime_ns, 0)
    return data if same and stat.S_ISREG(now.st_mode) else _CHANGED
