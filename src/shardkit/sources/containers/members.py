"""What a reader of a container yields, and the columns in which its listing keeps that.

A listing has the columns of a folder's, and these, which say where a member's bytes are:

- `holder`: the full path or URL of a file. It is the container, or a segment of the spool.
- `start`: the member's first byte in that file.
- `span`: for a member of a zip, how many bytes from there hold its header and data. Otherwise
  null: the bytes lie there as they are.
- `field`: set in place of `start` if the run has no spool, so the container must be read again.
  It is the --image-column to read it with, or empty.

`version` comes from the content: the zip's CRC, or else `content_version`. It is checked at each
read, and shows a later pack that an image is unchanged even if its container is a new file.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import UsageError
from shardkit.images import DEFAULT_MAX_BYTES
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.storage import Access, listing

LINK = "a link"  # the problem of a member until the listing has found what it points to

MAX_KEY_BYTES = 16_384

_TEXT = pa.dictionary(pa.int32(), pa.string())
PLACE = ("holder", "start", "span", "field")
SCHEMA = pa.schema(
    [
        *listing.SCHEMA,
        *zip(PLACE, (_TEXT, pa.int64(), pa.int64(), _TEXT), strict=True),
        ("file", pa.int32()),  # the container's position among those of the source
        ("text", pa.large_binary()),
    ]
)


class Member(NamedTuple):
    name: str
    size: int
    data: bytes | None = None  # None if it is too large
    start: int | None = None  # in the container, if the bytes lie there as they are
    text: bytes | None = None  # a side file's content, a link's target, or a record's JSON
    problem: str | None = None


@dataclass(frozen=True)
class Reading:
    """How to read containers."""

    access: Access
    image_column: str | None = None
    encoding: str | None = None  # of names that are not UTF-8
    max_bytes: int = DEFAULT_MAX_BYTES  # a larger member is listed, and never held in memory

    @classmethod
    def of(cls, options: PackOptions) -> Reading:
        limit = options.max_image_bytes or DEFAULT_MAX_BYTES
        return cls(options.access, options.image_column, options.encoding, limit)


def content_version(data: bytes) -> int:
    return int.from_bytes(xxhash.xxh3_128_digest(data)[:8], "little", signed=True)


def replaced(table: pa.Table, name: str, values: Any) -> pa.Table:
    field = SCHEMA.field(name)
    return table.set_column(SCHEMA.get_field_index(name), field, values.cast(field.type))


def as_folder(members: pa.Table) -> pa.Table:
    """Return a folder's listing whose versions count the rows from 1, for `rows_of`."""
    long = members["name"].filter(pc.greater(pc.binary_length(members["name"]), MAX_KEY_BYTES))
    if len(long):  # no file system has one, and an index has no room for it
        raise UsageError(
            f"The name {long[0].as_py()[:80]!r}... is longer than {MAX_KEY_BYTES:,} bytes, the "
            "limit for a key. Give that file or record a shorter one."
        )
    numbers = pa.array(np.arange(1, len(members) + 1))
    return replaced(members, "version", numbers).select(listing.SCHEMA.names)


def rows_of(images: pa.Table) -> pa.Array:
    """Return the member behind each image of an inventory that was taken of `as_folder`."""
    numbers = images["version"].to_numpy() - 1
    return pa.array(numbers, mask=numbers < 0)


def with_places(images: pa.Table, members: pa.Table, rows: Any) -> pa.Table:
    """Say where the bytes of images are. `rows` are theirs in `members`, or null."""
    is_all = len(rows) == len(members) and not rows.null_count
    is_all = is_all and bool((np.diff(rows.to_numpy()) > 0).all())  # which saves a copy

    def taken(name: str) -> Any:
        return members[name] if is_all else members[name].take(rows)

    images = columns.with_column(images, "version", taken("version").fill_null(0))
    for name in PLACE:
        # Columns of nulls would cost the planner as much memory as full ones.
        if name in ("holder", "start") or members[name].null_count < len(members):
            images = images.append_column(name, taken(name))
    pa.default_memory_pool().release_unused()
    return images


def rivals(members: pa.Table, first: Any) -> tuple[int, int] | None:
    """Return two members that differ, though `first` gives them as rows of the same name."""
    sizes, versions = members["size"].to_numpy(), members["version"].to_numpy()
    other = np.flatnonzero((sizes != sizes[first]) | (versions != versions[first]))
    return (int(first[other[0]]), int(other[0])) if len(other) else None
