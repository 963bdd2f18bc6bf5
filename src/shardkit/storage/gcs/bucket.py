"""Single calls to a bucket: a page of names, metadata, small writes. Names here are whole."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from shardkit.errors import NotFound, StorageError
from shardkit.storage.gcs.failures import Garbled, Unsupported, refused
from shardkit.storage.gcs.service import Service, library_options, service_for
from shardkit.storage.store import Access
from shardkit.storage.traffic import Traffic
from shardkit.text import printable

T = TypeVar("T")

PAGE_SIZE = 1000
_FIELDS = "items(name,size,generation),prefixes,nextPageToken"
_CONTENT_TYPE = "application/octet-stream"


class Page(NamedTuple):
    items: list[dict[str, str]]  # name, size and generation, sorted by name
    folders: list[str]
    token: str | None  # None on the last page; any page may be short or empty


class Metadata(NamedTuple):
    size: int
    generation: int
    crc32c: str | None  # in base64; an emulator may give none
    gzipped: bool  # stored with Content-Encoding: gzip


@dataclass(frozen=True)
class Bucket:
    """Holds no connection, so it can be pickled and used after a fork."""

    name: str
    access: Access
    traffic: Traffic | None = None

    @property
    def service(self) -> Service:
        return service_for(self.access)

    def call(self, name: str, attempt: Callable[[], T]) -> T:
        try:
            name.encode()
        except UnicodeEncodeError as error:
            raise StorageError(
                f"gs://{self.name}/{printable(name)} cannot exist, since Cloud Storage takes only "
                "UTF-8 names. Use a local folder."
            ) from error
        return self.service.call(self.name, name, attempt, self.traffic)

    def sign_in(self) -> None:
        """Call before starting threads, or without credentials each would search in turn."""
        service_for(self.access)

    def page(self, prefix: str, token: str | None = None, **query: Any) -> Page:
        """Return one page. `query` takes the keywords of `list_blobs`."""

        def attempt() -> Page:
            listing = self.service.client.list_blobs(
                self.service.bucket(self.name),
                prefix=prefix or None,
                page_token=token,
                fields=_FIELDS,
                **{"page_size": PAGE_SIZE, **query, **library_options()},
            )
            raw = next(listing.pages).raw_page  # a Blob for each name would cost far more
            return Page(raw.get("items", []), raw.get("prefixes", []), raw.get("nextPageToken"))

        return self.call(prefix, attempt)

    def pages(self, prefix: str, **query: Any) -> Iterator[Page]:
        yield (page := self.page(prefix, **query))
        while page.token:
            yield (page := self.page(prefix, page.token, **query))

    def object_path(self, name: str, **query: object) -> str:
        """Return the JSON API's path for an object, for a request that bypasses the library."""
        if self.access.billing_project:
            query["userProject"] = self.access.billing_project
        path = f"/storage/v1/b/{self.name}/o/{quote(name, safe='', errors='surrogateescape')}"
        return f"{path}?{urlencode(query)}" if query else path

    def describe(self, name: str) -> Metadata | None:
        """Return None if there is no such object."""

        def attempt() -> Metadata:
            status, _, body = self.service.get(self.object_path(name), {}, 0, self.traffic)
            if status != 200:
                raise refused(status, body)
            try:
                found = json.loads(body)
                size, generation = int(found["size"]), int(found["generation"])
            except (ValueError, LookupError, TypeError) as error:
                raise Garbled("the reply is not an object's metadata") from error
            is_gzipped = found.get("contentEncoding") == "gzip"
            return Metadata(size, generation, found.get("crc32c"), is_gzipped)

        try:
            return self.call(name, attempt)
        except NotFound:
            return None

    def put(self, name: str, data: bytes, generation: int) -> None:
        """Write `data` over that generation, where 0 means no object. Raises Conflict."""
        self.call(
            name,
            lambda: self._new_blob(name).upload_from_string(
                data,
                _CONTENT_TYPE,
                if_generation_match=generation,
                checksum="crc32c",
                **library_options(uploading=True),
            ),
        )

    def begin_upload(self, name: str) -> str:
        """Return the URL of a resumable upload that can only create `name`."""
        url: str = self.call(
            name,
            lambda: self._new_blob(name).create_resumable_upload_session(
                _CONTENT_TYPE, if_generation_match=0, checksum=None, **library_options()
            ),
        )
        return url

    def delete(self, name: str) -> None:
        with suppress(NotFound):
            self.call(name, lambda: self._blob(name).delete(**library_options()))

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        blob = self._blob(source)
        options = {"if_generation_match": None if overwrite else 0, **library_options()}
        try:
            self.call(source, lambda: blob.bucket.move_blob(blob, target, **options))
        except Unsupported:
            self._copy(source, target, options)
            self.delete(source)

    def _copy(self, source: str, target: str, options: dict[str, Any]) -> None:
        token = None
        while token := self.call(
            source, partial(self._blob(target).rewrite, self._blob(source), token, **options)
        )[0]:
            pass

    def _blob(self, name: str) -> Any:
        return self.service.bucket(self.name).blob(name)

    def _new_blob(self, name: str) -> Any:
        blob = self._blob(name)
        # By default a public object is cached for an hour, and readers would miss a new manifest.
        blob.cache_control = "no-cache"
        return blob
