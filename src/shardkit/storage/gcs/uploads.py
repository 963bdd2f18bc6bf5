"""Streaming a new object. It appears whole and checked, or not at all."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import urlsplit

import google_crc32c

from shardkit.errors import Conflict, StorageError, UploadLost
from shardkit.storage.gcs.bucket import Bucket
from shardkit.storage.gcs.downloads import encode_crc32c
from shardkit.storage.gcs.failures import Garbled, refused
from shardkit.storage.threads import Pool, abandonable

CHUNK_BYTES = 16 << 20
_QUANTUM = 256 << 10  # every chunk but the last is a multiple of this
_CANCEL_SECONDS = 0.5


@contextmanager
def upload(bucket: Bucket, name: str) -> Iterator[Callable[[bytes], object]]:
    stream = _Stream(bucket, name)
    try:
        with closing(stream.sender):
            yield stream.write
            stream.finish()
    except BaseException:
        stream.session.cancel()
        raise


class _Stream:
    """Fills one chunk while a thread sends the one before. A small file is a single request."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self.session = _Session(bucket, name)
        self.sender = Pool(1)
        self._sending: Future[None] | None = None
        self._buffer = bytearray()
        self._crc32c = 0

    def write(self, data: bytes) -> None:
        self._crc32c = google_crc32c.extend(self._crc32c, bytes(data))
        self._buffer += data
        if len(self._buffer) > CHUNK_BYTES:
            # At least one byte stays, so that the request with the checksum has a body.
            cut = (len(self._buffer) - 1) // _QUANTUM * _QUANTUM
            chunk, self._buffer = memoryview(self._buffer)[:cut], self._buffer[cut:]
            if self._sending:
                self.sender.result(self._sending)
            self._sending = self.sender.submit(self.session.send, chunk)

    def finish(self) -> None:
        checksum = encode_crc32c(self._crc32c)
        try:
            if self._sending:
                self.sender.result(self._sending)
                self.session.send(memoryview(self._buffer), checksum)
            else:
                self._bucket.put(self._name, bytes(self._buffer), 0)
        except Conflict:
            # A try whose reply was lost has landed, and the next one met it.
            found = self._bucket.describe(self._name)
            if found is None or found.crc32c != checksum:
                raise


class _Session:
    """A resumable upload, begun on first use."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._path = ""
        self._kept = 0  # the bytes that the service says it holds
        self._unsure = False
        self._published: str | None = None  # the finished object's CRC32C

    def send(self, chunk: memoryview, checksum: str | None = None) -> None:
        """Append `chunk`. With the whole object's checksum it is the last, and publishes it."""
        if not self._path:
            url = urlsplit(self._bucket.begin_upload(self._name))
            self._path = f"{url.path}?{url.query}"
        start, end = self._kept, self._kept + len(chunk)
        while self._published is None and (checksum or self._kept < end):
            self._bucket.call(self._name, lambda: self._advance(chunk, start, checksum))
        if self._published not in (None, checksum):
            self._bucket.delete(self._name)
            raise self._failed("arrived damaged")

    def cancel(self) -> None:
        """Free the session now. If this fails, it expires in a week and publishes nothing."""
        if self._path and self._published is None:
            request = self._bucket.service.connections.request
            delete = partial(request, "DELETE", self._path, {"Content-Length": "0"})
            with closing(Pool(1)) as pool:  # so that Ctrl-C need not wait for a dead network
                wait([pool.submit(abandonable, delete)], _CANCEL_SECONDS)

    def _advance(self, chunk: memoryview, start: int, checksum: str | None) -> None:
        """Send what the service lacks of `chunk`, or after a failure ask what it holds."""
        end, before = start + len(chunk), self._kept
        rest = chunk[:0] if self._unsure else chunk[before - start :]
        span = f"{before}-{end - 1}" if rest else "*"
        headers = {"Content-Range": f"bytes {span}/{end if checksum else '*'}"}
        if checksum:
            headers["X-Goog-Hash"] = f"crc32c={checksum}"
        asking, self._unsure = self._unsure, True
        status, reply, body = self._bucket.service.connections.request(
            "PUT", self._path, headers, rest
        )
        if status in (200, 201):
            self._published = json.loads(body).get("crc32c", checksum)
        elif status == 308:
            self._kept = int(reply.get("range", "=-1").partition("=")[2].removeprefix("0-")) + 1
            if not start <= self._kept <= end:
                raise self._failed("lost its place")
            self._unsure = False
            if asking and self._kept < end:
                # Within the same try, so that a chunk that always fails runs out of patience.
                self._advance(chunk, start, checksum)
            elif not asking and self._kept == before:
                raise Garbled("the service kept none of a chunk")
        elif status in (400, 404, 410):
            kind = StorageError if status == 400 else UploadLost
            raise self._failed(f"was dropped ({refused(status, body)})", kind)
        else:
            raise refused(status, body)

    def _failed(self, how: str, kind: type[StorageError] = StorageError) -> StorageError:
        return kind(
            f"The upload of gs://{self._bucket.name}/{self._name} {how}. Run the same command "
            "again: finished work is kept."
        )
