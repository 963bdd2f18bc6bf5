"""Listing a prefix with many pages in flight, however its names are spread.

Pages of one listing come one after another, so the names are divided into spans as they are found.
Names are far from uniform: millions may share `train/img_00`. So the cuts follow the last name
seen. For `img_0999` they are `img_1`, `img_2`, ..., then `imh`, ..., `in`, ..., `j`, ... A wrong
guess costs one empty page, and never a name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from os.path import commonprefix
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

import pyarrow as pa

from shardkit.errors import NotFound
from shardkit.storage import listing
from shardkit.storage.gcs.bucket import Bucket, Page
from shardkit.storage.store import escape_name
from shardkit.storage.threads import Pool

_ALPHABETS = (digits, ascii_uppercase, ascii_lowercase)
_THREADS = 32
_TELLING_PAGE = 50  # fewer names than this say too little about those to come


class Span(NamedTuple):
    """The names under `prefix` from `start` up to, but without, `end`. None is no bound."""

    prefix: str
    start: str | None = None
    end: str | None = None
    token: str | None = None


def divide(bucket: Bucket, prefix: str, count: int) -> list[Span]:
    """Return spans that cover the prefix. They may be uneven, since `scan` divides them further."""
    page = next((page for page in bucket.pages(prefix) if page.items), None)
    if page is None and prefix:
        raise NotFound(f"gs://{bucket.name}/{prefix} holds no objects. Check its spelling.")
    whole = Span(prefix)
    return _split(whole, None, _cuts(whole, page, count - 1) if page else [])


def scan(bucket: Bucket, root: str, span: Span) -> Iterator[pa.RecordBatch]:
    """Yield the span's objects by their names under `root`. Idle threads take over parts of it."""

    def read(span: Span) -> tuple[Span, Page]:
        query = {"start_offset": span.start, "end_offset": span.end}
        return span, bucket.page(span.prefix, span.token, **query)

    with closing(Pool(_THREADS)) as pool:
        running = {pool.submit(read, span)}
        while running:
            done = pool.first_done(running)
            running.remove(done)
            span, page = done.result()
            items, rest = page.items, []
            if cuts := _cuts(span, page, _THREADS - len(running) - 1):
                # A token is good only for its own query, so the rest starts over at the last name.
                rest = _split(span, items.pop()["name"], cuts)
            elif page.token:
                rest = [span._replace(token=page.token)]
            running.update(pool.submit(read, part) for part in rest)
            if batch := _batch(items, root):
                yield batch


def _cuts(span: Span, page: Page, count: int) -> list[str]:
    if count < 1 or not page.token or len(page.items) < _TELLING_PAGE:
        return []
    return choose_cuts([item["name"] for item in page.items], span.prefix, span.end, count)


def _split(span: Span, start: str | None, cuts: list[str]) -> list[Span]:
    return [Span(span.prefix, low, high) for low, high in pairwise([start, *cuts, span.end])]


def _batch(items: list[dict[str, str]], root: str) -> pa.RecordBatch:
    files = [item for item in items if not item["name"].endswith("/")]  # not folder placeholders
    names = [item["name"][len(root) :] for item in files]
    columns = [
        [escape_name(name.encode()) if "\\" in name else name for name in names],
        [int(item["size"]) for item in files],
        [int(item["generation"]) for item in files],
        pa.nulls(len(files), pa.string()),
    ]
    return pa.record_batch(columns, schema=listing.SCHEMA)


def choose_cuts(names: Sequence[str], prefix: str, end: str | None, count: int) -> list[str]:
    """Return up to `count` sorted names between `names[-1]` and `end`, all under `prefix`."""
    last = names[-1]
    shallowest = len(prefix) if end is None else _shared(last, end)
    varying = min(_shared(names[0], last), len(last) - 1)
    # Where the page itself varies, a step over as many characters as it spans is about a page.
    spanned = len({name[varying : varying + 1] for name in names})
    candidates = []
    for depth in range(varying, shallowest - 1, -1):
        step = spanned if depth == varying else 1
        candidates += [last[:depth] + char for char in _after(last[depth])[step - 1 :: step]]
    candidates = [cut for cut in candidates if end is None or cut < end]
    if len(candidates) <= count:
        return candidates
    return [candidates[(2 * index + 1) * len(candidates) // (2 * count)] for index in range(count)]


def _shared(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 - names, not paths


def _after(char: str) -> Sequence[str]:
    """Return likely characters above `char`, in order."""
    for alphabet in _ALPHABETS:
        if char in alphabet:
            return alphabet.partition(char)[2]
    if char.isascii():
        return [alphabet[0] for alphabet in _ALPHABETS if alphabet[0] > char]
    points = (ord(char) + 2**power for power in range(15))
    return [chr(point) for point in points if point < 0xD800 or 0xE000 <= point < 0x110000]
