"""Reading objects: one GET each, with no request for metadata."""

from __future__ import annotations

import base64
import gzip
import io
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import google_crc32c

from shardkit.errors import Conflict, NotFound, StorageError
from shardkit.storage.gcs.bucket import Bucket
from shardkit.storage.gcs.connections import Response
from shardkit.storage.gcs.failures import Garbled, refused
from shardkit.storage.store import Unavailable
from shardkit.text import format_size

T = TypeVar("T")

LARGEST_INFLATED_SOURCE = 500_000_000
_FIRST_AHEAD = 64 << 10
_MOST_AHEAD = 16 << 20
_CRC32C = re.compile(r"crc32c=([^,\s]+)")
_MISSING = Unavailable("missing", "the object was deleted after it was listed")
_CHANGED = Unavailable("changed", "the object was replaced after it was listed")


class Download(NamedTuple):
    body: bytes
    gzipped: bool  # whether `body` is still to be inflated
    stored_size: int
    generation: int  # 0 if the server did not say


def encode_crc32c(value: int) -> str:
    return base64.b64encode(value.to_bytes(4, "big")).decode()


def read_object(bucket: Bucket, name: str, generation: int = 0) -> tuple[bytes, int]:
    """Return an object's checked content and its generation."""
    download = _download(bucket, name, generation, None)
    try:
        return _inflate(download.body) if download.gzipped else download.body, download.generation
    except Garbled as error:
        raise StorageError(f"Cannot read gs://{bucket.name}/{name}: {error}.") from error


def fetch_source(bucket: Bucket, name: str, size: int, generation: int) -> Download | Unavailable:
    """Return an object's checked bytes if it is still as listed."""
    try:
        download = _download(bucket, name, generation, size)
    except NotFound as error:
        # A proxy can say 404 too, and a skip is for good. So it takes a second opinion.
        if (found := bucket.describe(name)) is None:
            return _MISSING
        if generation and found.generation != generation:
            return _CHANGED
        raise StorageError(
            f"gs://{bucket.name}/{name} exists, but its download was answered with HTTP 404. Check "
            "HTTPS_PROXY, and run the same command again: finished work is kept."
        ) from error
    except Conflict:
        return _CHANGED
    return download if download.stored_size == size else _CHANGED


def source_content(download: Download | Unavailable) -> bytes | Unavailable:
    if isinstance(download, Unavailable):
        return download
    if not download.gzipped:
        return download.body
    try:
        data = _inflate(download.body, LARGEST_INFLATED_SOURCE + 1)
    except Garbled as error:  # its checksum was right, so it was stored that way
        return Unavailable("unreadable", str(error))
    if len(data) > LARGEST_INFLATED_SOURCE:
        return Unavailable("unreadable", f"inflates to over {format_size(LARGEST_INFLATED_SOURCE)}")
    return data


def read_range(bucket: Bucket, name: str, start: int, length: int, generation: int = 0) -> bytes:
    """Return these bytes of an object, fewer only at its end."""

    def accept(response: Response) -> Response:
        if response.status == 200:
            return response._replace(body=_checked(response).body[start : start + length])
        if response.status in (206, 416):
            return response
        raise refused(response.status, response.body)

    span = f"bytes={start}-{start + max(length, 1) - 1}"
    status, headers, body = _get(bucket, name, generation, length, {"Range": span}, accept)
    # A gzip-encoded object comes whole and inflated, unless it is marked no-transform: then the
    # range counts its stored bytes.
    gzipped = headers.get("content-encoding") == "gzip"
    if status == 416:
        found = bucket.describe(name)
        body, gzipped = b"", found is not None and found.gzipped
    if gzipped:
        return read_object(bucket, name, generation)[0][start : start + length]
    return body[:length]


def _download(bucket: Bucket, name: str, generation: int, size: int | None) -> Download:
    # The checksum is that of the stored bytes, so a gzip-encoded object must come as it is stored.
    return _get(bucket, name, generation, size, {"Accept-Encoding": "gzip"}, _checked)


def _get(
    bucket: Bucket,
    name: str,
    generation: int,
    size: int | None,
    headers: dict[str, str],
    accept: Callable[[Response], T],
) -> T:
    # Unlike `generation=`, this tells a replaced object (412) from a deleted one (404).
    pin = {"ifGenerationMatch": generation} if generation else {}
    path = "/download" + bucket.object_path(name, alt="media", **pin)
    service, traffic = bucket.service, bucket.traffic

    def attempt() -> T:
        response = service.get(path, headers, size, traffic)
        if traffic and response.status < 300:
            traffic.add(bytes=len(response.body))
        return accept(response)

    return service.call(bucket.name, name, attempt, traffic)


def _checked(response: Response) -> Download:
    status, headers, body = response
    stored_gzipped = headers.get("x-goog-stored-content-encoding") == "gzip"
    gzipped = headers.get("content-encoding") == "gzip"
    if gzipped and (status != 200 or not stored_gzipped):  # compressed only for the journey
        body, gzipped = _inflate(body), False
    if status != 200:
        raise refused(status, body)
    size = len(body)
    if stored_gzipped and not gzipped:  # inflated on the way, so the checksum does not apply
        size = int(headers.get("x-goog-stored-content-length", size))
    elif (expected := _CRC32C.search(",".join(headers.get_all("x-goog-hash", ())))) and (
        expected[1] != encode_crc32c(google_crc32c.value(body))
    ):
        raise Garbled("the bytes that arrived do not match the object's CRC32C")
    return Download(body, gzipped, size, int(headers.get("x-goog-generation", 0)))


def _inflate(body: bytes, limit: int = -1) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit)
    except (OSError, EOFError, zlib.error) as error:
        raise Garbled("it is marked as gzip but does not inflate") from error


class RangedFile(io.BufferedIOBase):
    """An object as a seekable file.

    A read after a seek fetches just its bytes. Reads in a row fetch more and more ahead.
    """

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0
        self._block = b""
        self._block_start = 0
        self._ahead = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("Cannot seek to before the start of a file.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self._look(self._size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(_FIRST_AHEAD if size < 0 else size)

    def peek(self, size: int = 0) -> bytes:
        """Lets `readline` look for a line's end without reading byte by byte."""
        return self._look(max(size, 512))

    def _look(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        if size <= 0:
            return b""
        offset = self._position - self._block_start
        in_a_row = bool(self._block) and 0 <= offset <= len(self._block)
        held = self._block[offset : offset + size] if in_a_row else b""
        if len(held) < size:
            self._ahead = min(max(2 * self._ahead, _FIRST_AHEAD), _MOST_AHEAD) if in_a_row else 0
            more = self._read_range(self._position + len(held), size - len(held) + self._ahead)
            self._block, self._block_start = held + more, self._position
            return self._block[:size]
        return held
