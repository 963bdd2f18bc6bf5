"""A folder on local disk, or on anything mounted like one."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import shutil
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

import xxhash

from shardkit.errors import Conflict
from shardkit.storage.base import WORK, Range, Stat, Store, Unavailable, Wanted
from shardkit.storage.excerpts import Excerpt, Parts
from shardkit.storage.local_direct import DirectFile
from shardkit.storage.local_errors import ABSENT, storage_errors
from shardkit.storage.local_fetch import fetch_files
from shardkit.storage.local_ranges import MeteredFile, OpenFile, read_excerpts, read_ranges
from shardkit.storage.local_writer import BlockWriter

if TYPE_CHECKING:
    import pyarrow as pa


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB and some FUSE mounts cannot
            raise
    finally:
        os.close(descriptor)


def _make_folder(path: str) -> None:
    """Create a folder and its parents so that they survive a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folder(parent)
        os.makedirs(path, exist_ok=True)
        _sync_folder(parent)


class LocalStore(Store):
    """Conditional writes check and rename under a file lock, so they need no hard links."""

    remote = False

    def __init__(self, url: str) -> None:
        self.url = url

    def stat(self, name: str) -> Stat | None:
        with storage_errors(path := self.locate(name)), suppress(*ABSENT):
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode):
                return Stat(found.st_size, found.st_mtime_ns)
        return None

    def children(self, folder: str = "", limit: int | None = None) -> list[str]:
        with (
            storage_errors(path := self.locate(folder)),
            suppress(*ABSENT),
            os.scandir(path) as entries,
        ):
            return sorted(e.name + "/" * os.path.isdir(e) for e in islice(entries, limit))
        return []

    def files(self, folder: str, *, recursive: bool = True) -> dict[str, Stat]:
        found = {}
        for child in self.children(folder):
            name = f"{folder}/{child}" if folder else child
            if child.endswith("/"):
                found.update(self.files(name[:-1]) if recursive else {})
            elif status := self.stat(name):
                found[name] = status
        return found

    def read(self, name: str) -> bytes:
        with storage_errors(self.locate(name)), self.open(name) as file:
            return file.read()

    def read_versioned(self, name: str) -> tuple[bytes, int]:
        data = self.read(name)
        return data, xxhash.xxh3_128_intdigest(data)

    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        return self._open_file(name).read

    def _open_file(self, name: str) -> OpenFile:
        return OpenFile(self.locate(name), self.traffic)

    def read_ranges(self, ranges: Iterable[Range], *, ahead: int = 64 << 20) -> Generator[bytes]:
        return read_ranges(self._open_file, ranges, ahead)

    def read_excerpts(
        self, excerpts: Iterable[Excerpt], *, ahead: int = 64 << 20
    ) -> Generator[Parts]:
        return read_excerpts(self._open_file, excerpts, ahead)

    def stream(self, name: str, size: int) -> Generator[bytes | memoryview]:
        with storage_errors(path := self.locate(name)), DirectFile(path, "r") as file:
            while size and (block := file.read_block()[:size]):
                size -= len(block)
                if self.traffic:
                    self.traffic.add(bytes=len(block), requests=1)
                yield block

    def open(self, name: str) -> BinaryIO:
        with storage_errors(path := self.locate(name)):
            return (
                io.BufferedReader(MeteredFile(path, self.traffic))
                if self.traffic
                else open(path, "rb")
            )

    def create(self, name: str, data: bytes) -> None:
        with storage_errors(path := self.locate(name)), self._lock():
            if os.path.lexists(path):
                raise Conflict(f"{path} exists already.")
            self._publish(path, data)

    def replace(self, name: str, data: bytes, token: int) -> None:
        with storage_errors(path := self.locate(name)), self._lock():
            if self.stat(name) is None or self.read_versioned(name)[1] != token:
                raise Conflict(f"{path} was changed by another process.")
            self._publish(path, data)

    @contextmanager
    def writer(self, name: str) -> Iterator[Callable[[bytes], object]]:
        with storage_errors(path := self.locate(name)):
            _make_folder(os.path.dirname(path))
            file = BlockWriter(path)

        def write(data: bytes) -> None:
            with storage_errors(path):
                file.write(data)

        try:
            yield write
            with storage_errors(path):
                file.finish()
                file.close()
                _sync_folder(os.path.dirname(path))
        except BaseException:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(path)
            raise

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        old, new = self.locate(source), self.locate(target)
        with storage_errors(self.url), self._lock():
            if not overwrite and os.path.lexists(new):
                raise Conflict(f"{new} exists already.")
            _make_folder(os.path.dirname(new))
            with storage_errors(old):
                os.replace(old, new)

    def _sync(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with storage_errors(path := self.locate(folder)):
                _sync_folder(path)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with storage_errors(path := self.locate(name)), suppress(*ABSENT):
                os.unlink(path)

    def delete_tree(self, folder: str) -> None:
        def unless_raced(_call: object, _path: str, info: Any) -> None:
            # Another run may be deleting here too, or a late task writing.
            if not isinstance(info[1], ABSENT) and info[1].errno != errno.ENOTEMPTY:
                raise info[1]

        with storage_errors(path := self.locate(folder)):
            shutil.rmtree(path, onerror=unless_raced)

    def scan_parts(self, folder: str, count: int) -> list[Any]:
        from shardkit.storage.local_scan import divide

        with storage_errors(self.locate(folder)):
            return divide(os.fsencode(self.url), os.fsencode(folder), count)

    def scan(self, part: Any) -> Iterator[pa.RecordBatch]:
        from shardkit.storage.local_scan import scan

        with storage_errors(self.url):
            yield from scan(os.fsencode(self.url), part)

    def fetch(self, wanted: Iterable[Wanted]) -> Generator[bytes | Unavailable]:
        with closing(fetch_files(self.url, wanted)) as files:
            for file in files:
                if self.traffic and isinstance(file, bytes):
                    self.traffic.add(bytes=len(file), requests=1)
                yield file

    @contextmanager
    def _lock(self) -> Iterator[None]:
        _make_folder(self.locate(WORK))
        with open(self.locate(f"{WORK}/lock"), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _publish(self, path: str, data: bytes) -> None:
        # One fixed name is safe under the lock, and the next write clears what a crash left.
        pending = self.locate(f"{WORK}/pending")
        with open(pending, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _make_folder(os.path.dirname(path))
        os.replace(pending, path)
        _sync_folder(os.path.dirname(path))
