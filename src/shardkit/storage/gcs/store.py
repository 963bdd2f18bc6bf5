"""A prefix in a Cloud Storage bucket."""

from __future__ import annotations

import base64
import dataclasses
import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Self, TypeVar, cast

from shardkit.errors import NotFound, UsageError
from shardkit.storage.gcs.bucket import PAGE_SIZE, Bucket
from shardkit.storage.gcs.downloads import (
    Download,
    RangedFile,
    fetch_source,
    read_object,
    read_range,
    source_content,
)
from shardkit.storage.gcs.service import MOST_IN_FLIGHT
from shardkit.storage.gcs.uploads import upload
from shardkit.storage.machine import reuse_freed_memory
from shardkit.storage.store import (
    REMOTE_READ_BYTES,
    Access,
    Span,
    Stat,
    Store,
    Unavailable,
    Wanted,
    unescape_name,
)
from shardkit.storage.threads import map_ahead
from shardkit.storage.traffic import Traffic

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

_BUCKET_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")
_UNSENDABLE = re.compile(r"[\r\n\ud800-\udfff]")
_FETCH_BYTES = 32 << 20
_MOST_AHEAD = 1024  # far more than are in flight, so that one slow request does not idle the rest
_RANGE_THREADS = 64
_WRITE_THREADS = 32


class GcsStore(Store):
    """Conditional writes are preconditions on an object's generation."""

    remote = True

    def __init__(self, url: str, access: Access) -> None:
        self.url = url
        bucket, _, self._root = self.locate("-")[len("gs://") : -1].partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):
            raise UsageError(
                f"{bucket!r} in {url} is not a bucket's name, which has only lower-case letters, "
                "digits and, between them, dots, dashes and underscores."
            )
        for text in (url, access.billing_project or ""):
            if _UNSENDABLE.search(text):
                raise UsageError(
                    f"{text!r} has a line break or a byte that is not UTF-8, which Cloud Storage "
                    "does not take. Check its spelling."
                )
        self._bucket = Bucket(bucket, access)

    def metered(self, traffic: Traffic) -> Self:
        view = super().metered(traffic)
        view._bucket = dataclasses.replace(self._bucket, traffic=traffic)
        return view

    def stat(self, name: str) -> Stat | None:
        found = self._bucket.describe(self._root + name) if name else None
        return None if found is None else Stat(found.size, found.generation)

    def entries(
        self, folder: str, *, recursive: bool = False, limit: int | None = None
    ) -> dict[str, Stat | None]:
        prefix, delimiter = self._prefix(folder), None if recursive else "/"
        # One more than the limit, since the folder's own placeholder may be among them.
        page_size = PAGE_SIZE if limit is None else min(limit + 1, PAGE_SIZE)
        found: dict[str, Stat | None] = {}
        for page in self._bucket.pages(prefix, delimiter=delimiter, page_size=page_size):
            found |= dict.fromkeys(page.folders)
            for item in page.items:
                if recursive or item["name"] != prefix:
                    found[item["name"]] = Stat(int(item["size"]), int(item["generation"]))
            if limit is not None and len(found) >= limit:
                break
        return {name.removeprefix(self._root): stat for name, stat in found.items()}

    def read_versioned(self, name: str) -> tuple[bytes, int]:
        return read_object(self._bucket, self._root + name)

    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        return partial(read_range, self._bucket, self._root + name)

    def open(self, name: str) -> BinaryIO:
        whole = self._root + name
        found = self._bucket.describe(whole) if name else None
        if found is None:
            raise NotFound(f"{self.locate(name)} does not exist.")
        if found.gzipped:  # the service cannot give a range of it
            return io.BytesIO(read_object(self._bucket, whole)[0])
        read = partial(read_range, self._bucket, whole, generation=found.generation)
        return cast(BinaryIO, RangedFile(read, found.size))

    def put(self, name: str, data: bytes, token: int | None) -> None:
        self._bucket.put(self._root + name, data, token or 0)

    def writer(self, name: str) -> AbstractContextManager[Callable[[bytes], object]]:
        return upload(self._bucket, self._root + name)

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        self._bucket.rename(self._root + source, self._root + target, overwrite=overwrite)

    def remove(self, name: str) -> None:
        self._bucket.delete(self._root + name)

    def checksum(self, name: str) -> tuple[int, int] | None:
        """The service keeps each object's CRC32C, so nothing need be downloaded."""
        found = self._bucket.describe(self._root + name)
        if found is not None and found.crc32c:
            return found.size, int.from_bytes(base64.b64decode(found.crc32c))
        return super().checksum(name)

    def _read_ahead(
        self, finish: Callable[[Span, bytes], T], spans: Iterable[Span], ahead: int
    ) -> Generator[T]:
        self._bucket.sign_in()
        return map_ahead(
            lambda span: finish(span, self.range_reader(span[0])(span[1], span[2])),
            spans,
            threads=_RANGE_THREADS,
            budget=ahead,
            cost=lambda span: max(span[2], ahead // _MOST_AHEAD, 1),
            overtaking=ahead,  # so that the network is not idle while a late read is repeated
        )

    def stream(self, name: str, size: int) -> Generator[bytes | memoryview]:
        reuse_freed_memory()
        starts = range(0, size, REMOTE_READ_BYTES)
        blocks = ((name, start, min(REMOTE_READ_BYTES, size - start)) for start in starts)
        return self.read_ranges(blocks, ahead=4 * REMOTE_READ_BYTES)

    def scan_parts(self, folder: str, count: int) -> list[Any]:
        from shardkit.storage.gcs.scan import divide

        return divide(self._bucket, self._prefix(folder), count)

    def scan(self, part: Any) -> Iterator[pa.RecordBatch]:
        from shardkit.storage.gcs.scan import scan

        return scan(self._bucket, self._root, part)

    def fetch(self, wanted: Iterable[Wanted]) -> Generator[bytes | Unavailable]:
        def fetch_one(file: Wanted) -> Download | Unavailable:
            name = unescape_name(file[0]).decode(errors="surrogateescape")
            return fetch_source(self._bucket, self._root + name, file[1], file[2])

        self._bucket.sign_in()
        downloads = map_ahead(
            fetch_one,
            wanted,
            threads=MOST_IN_FLIGHT,
            budget=_FETCH_BYTES,
            cost=lambda file: max(file[1], _FETCH_BYTES // _MOST_AHEAD),
        )
        with closing(downloads):
            # Inflated only in its turn, since the budget counts stored bytes.
            yield from map(source_content, downloads)

    def _prefix(self, folder: str) -> str:
        """Ends in a slash, so that `cat` does not take in `cats`."""
        return f"{self._root}{folder}/" if folder else self._root

    def _for_each(self, action: Callable[[T], None], items: Iterable[T]) -> None:
        self._bucket.sign_in()
        for _ in map_ahead(action, items, threads=_WRITE_THREADS, budget=_MOST_AHEAD):
            pass
