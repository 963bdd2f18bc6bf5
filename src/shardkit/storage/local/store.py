"""A folder on local disk, or on anything mounted like one."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import xxhash

from shardkit.errors import Conflict, StorageError
from shardkit.storage.local.direct import BlockWriter, DirectFile
from shardkit.storage.local.files import (
    ABSENT,
    MeteredFile,
    OpenFile,
    make_folder,
    storage_errors,
    sync_folder,
)
from shardkit.storage.local.ranges import read_ahead
from shardkit.storage.local.uncached import UncachedReader
from shardkit.storage.store import WORK, Excerpt, Parts, Span, Stat, Store, Unavailable, Wanted

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")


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

    def entries(
        self, folder: str, *, recursive: bool = False, limit: int | None = None
    ) -> dict[str, Stat | None]:
        prefix = f"{folder}/" if folder else ""
        found: dict[str, Stat | None] = {}
        with (
            storage_errors(path := self.locate(folder)),
            suppress(*ABSENT),
            os.scandir(path) as scan,
        ):
            if recursive and folder:
                found[prefix] = None
            for entry in islice(scan, limit):
                name = prefix + entry.name
                if not recursive:
                    found[name + "/" * os.path.isdir(entry)] = None
                elif entry.is_dir(follow_symlinks=False):
                    found |= self.entries(name, recursive=True)
                else:
                    found[name] = None
        return found

    def read_versioned(self, name: str) -> tuple[bytes, int]:
        with storage_errors(self.locate(name)), self.open(name) as file:
            data = file.read()
        return data, _token(data)

    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        return OpenFile(self.locate(name), self.traffic).read

    def open(self, name: str) -> BinaryIO:
        with storage_errors(path := self.locate(name)):
            if self.traffic:
                return io.BufferedReader(MeteredFile(path, self.traffic))
            return open(path, "rb")

    def put(self, name: str, data: bytes, token: int | None) -> None:
        with storage_errors(path := self.locate(name)), self._lock():
            if token is None:
                if os.path.lexists(path):
                    raise Conflict(f"{path} exists already.")
            elif not os.path.isfile(path) or _token(Path(path).read_bytes()) != token:
                raise Conflict(f"{path} was changed by another process.")
            # One fixed name is safe under the lock, and the next write clears what a crash left.
            pending = self.locate(f"{WORK}/pending")
            with open(pending, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            make_folder(os.path.dirname(path))
            os.replace(pending, path)
            sync_folder(os.path.dirname(path))

    @contextmanager
    def writer(self, name: str) -> Iterator[Callable[[bytes], object]]:
        with storage_errors(path := self.locate(name)):
            make_folder(os.path.dirname(path))
            file = BlockWriter(path)

        def write(data: bytes) -> None:
            with storage_errors(path):
                file.write(data)

        try:
            yield write
            with storage_errors(path):
                file.finish()
                file.close()
                sync_folder(os.path.dirname(path))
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
            make_folder(os.path.dirname(new))
            with storage_errors(old):
                os.replace(old, new)

    def remove(self, name: str) -> None:
        with storage_errors(path := self.locate(name)), suppress(*ABSENT):
            try:
                (os.rmdir if name.endswith("/") else os.unlink)(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # POSIX allows either
                    raise

    def delete_tree(self, folder: str) -> None:
        if os.path.islink(path := self.locate(folder)):  # what it leads to is not ours to delete
            raise StorageError(f"{path} is a link, and should be a folder. Remove the link.")
        super().delete_tree(folder)

    def _sync(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with storage_errors(path := self.locate(folder)):
                sync_folder(path)

    def _read_ahead(
        self, finish: Callable[[Span, bytes], T], spans: Iterable[Span], ahead: int
    ) -> Generator[T]:
        return read_ahead(finish, self._open_file, spans, ahead)

    def read_excerpts(
        self, excerpts: Iterable[Excerpt], *, ahead: int = 64 << 20
    ) -> Generator[Parts]:
        rest = iter(excerpts)
        if (first := next(rest, None)) is None:
            return
        rest, uncached = chain([first], rest), UncachedReader(self._open_file, self.traffic)
        if uncached.suits(first):
            yield from uncached.read_while_fast(rest, ahead)
        del uncached  # with its buffers and open files
        yield from super().read_excerpts(rest, ahead=ahead)

    def _open_file(self, name: str) -> OpenFile:
        return OpenFile(self.locate(name), self.traffic)

    def stream(self, name: str, size: int) -> Generator[bytes | memoryview]:
        with storage_errors(path := self.locate(name)), DirectFile(path, "r") as file:
            while size and (block := file.read_block()[:size]):
                size -= len(block)
                if self.traffic:
                    self.traffic.add(bytes=len(block), requests=1)
                yield block

    def scan_parts(self, folder: str, count: int) -> list[Any]:
        from shardkit.storage.local import sources  # which loads pyarrow

        with storage_errors(self.locate(folder)):
            return sources.divide(os.fsencode(self.url), os.fsencode(folder), count)

    def scan(self, part: Any) -> Iterator[pa.RecordBatch]:
        from shardkit.storage.local import sources

        with storage_errors(self.url):
            yield from sources.scan(os.fsencode(self.url), part)

    def fetch(self, wanted: Iterable[Wanted]) -> Generator[bytes | Unavailable]:
        from shardkit.storage.local import sources

        with closing(sources.fetch_files(self.url, wanted)) as files:
            for file in files:
                if self.traffic and isinstance(file, bytes):
                    self.traffic.add(bytes=len(file), requests=1)
                yield file

    @contextmanager
    def _lock(self) -> Iterator[None]:
        make_folder(self.locate(WORK))
        with open(self.locate(f"{WORK}/lock"), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _token(data: bytes) -> int:
    """A hash of the content, since a file can change twice within one tick of its clock."""
    return xxhash.xxh3_128_intdigest(data)
