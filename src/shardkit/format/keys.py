"""A commit's key table: a row for every image that it packed or left out, sorted by key.

It finds a record by its key, tells a later pack what is stored already, and tells `repair` where
each image came from. The images' meta columns are in it too, so they can be read without a shard.

A large commit has it in parts, each a file sorted by key. A key's part follows from the first byte
of its seeded hash, the one that also orders the records.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shardkit.format.annotation_columns import BYTES, REFERENCE

ROWS_PER_GROUP = 32_768

BUCKETS = 256  # the values of a hash's first byte, and so the most parts

LABEL_SETS = "labels"  # the meta column that holds the labels of a multi-label dataset

EXCLUDED = "excluded"
NOT_IN_SOURCE = "not in the source"  # the detail of an exclusion kept only for later appends
ANY_SPLIT = ""  # the split of an exclusion that names only a key

META_PREFIX = "meta/"
META_TYPES = {
    "string": pa.large_string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "list<string>": pa.list_(pa.large_string()),
    "list<int>": pa.list_(pa.int64()),
    "list<float>": pa.list_(pa.float64()),
    "json": pa.large_string(),  # anything else, a list that holds nulls included, as JSON text
    BYTES: REFERENCE,  # an attached file, of which a table says only where it is
}

_COLUMNS = [
    ("key", pa.large_string()),
    ("split", pa.string()),
    ("label", pa.int32()),  # -1 for none
    ("shard", pa.int32()),  # its number in the split; null if the image was left out
    ("path", pa.large_string()),  # relative to the commit's root
    ("offset", pa.int64()),  # of the image in that file; null if it is the whole file
    ("size", pa.int64()),
    ("version", pa.int64()),
    ("reason", pa.string()),
    ("detail", pa.large_string()),
    ("group", pa.large_string()),
    ("note", pa.string()),  # what another dataset had done to the image before
]

# Page checksums protect a lookup that reads one row group and not the whole file.
PARQUET_OPTIONS: dict[str, Any] = {
    "compression": "zstd",
    "use_dictionary": ["split", "label", "shard", "reason", "detail", "note"],
    "write_statistics": ["key", "shard"],
    "write_page_checksum": True,
}


def part_of(digest: Any, parts: int) -> Any:
    """Return the part for a key's 64-bit hash, or for each of an array of them."""
    return (digest >> 56) * parts // BUCKETS


def buckets_of(part: int, parts: int) -> range:
    """Return the first bytes of the hashes that `part_of` gives to one part."""
    return range(-(-part * BUCKETS // parts), -(-(part + 1) * BUCKETS // parts))


def schema(meta_types: Mapping[str, str]) -> pa.Schema:
    extra = [(META_PREFIX + name, META_TYPES[kind]) for name, kind in meta_types.items()]
    return pa.schema(_COLUMNS + extra)
