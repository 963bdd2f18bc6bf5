"""What a Split holds: records that a loader can read, and that can be described without images.

The description is a table with a row for each record, of which a caller names the columns:

- `key`, `label` (-1 for none), `width`, `height`, `group`, `note` and each `meta/<name>`
- for an attachment, `meta/<name>` says where it lies, and `Split.table` shows its size
- where the image lies, for a pack: `dataset` (its location), `path`, `offset`, `size` and `version`
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import DamagedDataset, UsageError
from shardkit.format.annotation_columns import REFERENCE
from shardkit.format.keys import META_PREFIX, META_TYPES, part_of
from shardkit.format.manifest import Commit
from shardkit.loading.records import Records, Rows
from shardkit.loading.weights import Shares
from shardkit.loading.windows import StoredRecords
from shardkit.reading.key_tables import KeyFinder, check_key_tables, commit_keys
from shardkit.reading.shards import Shards, repaired
from shardkit.sources.columns import hashes
from shardkit.storage.threads import map_ahead
from shardkit.text import some

T = TypeVar("T")

PLAIN_COLUMNS = ("key", "label", "width", "height", "group")
_TEXT, _WORD = pa.large_string(), pa.dictionary(pa.int32(), pa.string())
_TYPES = {
    **dict.fromkeys(("key", "group"), _TEXT),
    **dict.fromkeys(("label", "width", "height"), pa.int32()),
    **dict.fromkeys(("offset", "size", "version"), pa.int64()),
    **dict.fromkeys(("note", "dataset", "path"), _WORD),
}
_NEEDS = {"group": "group", "note": "note", "version": "content_hash"}  # beyond what a read needs


class Contents(Records, Protocol):
    @property
    def count(self) -> int: ...

    @property
    def weights(self) -> Shares | None: ...

    @property
    def origins(self) -> Sequence[Shards]:
        """The stored splits that the records come from."""

    def table(self, columns: Sequence[str]) -> pa.Table:
        """Return these columns for all records, without reading a shard."""

    def one(self, number: int) -> Rows:
        """Fetch one record with one read."""

    def numbers_of(self, key: str) -> list[int]:
        """Return the records with this key. Only a mix can have several."""


def schema_of(columns: Sequence[str], meta_types: Mapping[str, str]) -> pa.Schema:
    meta = {META_PREFIX + name: META_TYPES[kind] for name, kind in meta_types.items()}
    return pa.schema([(name, meta.get(name) or _TYPES[name]) for name in columns])


def shown_names(meta_types: Mapping[str, str]) -> dict[str, str]:
    """Return the columns of `Split.table`, by the names that they have there.

    A meta column goes by its own name, unless that is taken: then it is like `meta/width`.
    """
    names = {name: name for name in PLAIN_COLUMNS}
    for name in meta_types:
        taken = name in (*PLAIN_COLUMNS, "split") or name.startswith(META_PREFIX)
        names[META_PREFIX * taken + name] = META_PREFIX + name
    return names


def shown_table(contents: Contents, columns: Sequence[str] | None) -> pa.Table:
    known = shown_names(contents.meta_types)
    names = list(dict.fromkeys([columns] if isinstance(columns, str) else columns or known))
    for name in names:
        if name not in known:
            raise UsageError(f"The table has no column {name!r}. It has: {some(known, 20)}.")
    table = with_sizes(contents.table([known[name] for name in names])).rename_columns(names)
    if "label" not in names:
        return table
    labels = pc.if_else(pc.less(table["label"], 0), None, table["label"])
    return table.set_column(names.index("label"), "label", labels)


def with_sizes(table: pa.Table) -> pa.Table:
    """Replace where each attachment lies by its number of bytes."""
    sized = (pc.struct_field(c, "size") if c.type == REFERENCE else c for c in table.columns)
    return pa.table(list(sized), table.column_names)


class Stored(StoredRecords):
    """One split of one version of a dataset, as `Contents`."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        self.origins = [shards]
        self._starts = np.cumsum([0, *(entry.records for entry in shards.entries)]).tolist()
        self.count: int = self._starts[-1]
        self._manifest = shards.manifest

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.shards,)

    def one(self, number: int) -> Rows:
        shard, row = self.shards.places(np.array([number]))
        record = self.shards.record(int(shard[0]), int(row[0]))
        label = -1 if record.label is None else record.label
        labels, widths, heights = np.array([[label], [record.width], [record.height]])
        return Rows([record.key], [record.image], [record.meta], labels, widths, heights, {})

    def numbers_of(self, key: str) -> list[int]:
        shard = self._with_key_tables(lambda: self._finder.shard_of(key))
        if shard is None:
            return []
        return [self.shards.row_of(shard, key) + self._starts[shard]]

    def table(self, columns: Sequence[str]) -> pa.Table:
        schema = schema_of(columns, self.meta_types)
        return self._with_key_tables(lambda: pa.concat_tables(self._shard_tables(schema)))

    def _with_key_tables(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except DamagedDataset:  # a repair may have written a key table again
            self._manifest = repaired(self.shards.store, self._manifest)
            self.__dict__.pop("_finder", None)
            return read()

    @cached_property
    def _finder(self) -> KeyFinder:
        return KeyFinder(self.shards.store, self._manifest.commits, self.shards.split)

    def _shard_tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        shards, manifest = self.shards, self._manifest
        wanted = [name for name in schema.names if name.startswith(META_PREFIX)]
        extra = [_NEEDS[name] for name in schema.names if name in _NEEDS]
        for commit in manifest.commits:
            numbers = manifest.added(commit.version, shards.split)
            known = [META_PREFIX + name for name in list(manifest.meta)[: commit.meta_count]]
            stored = [name for name in wanted if name in known]
            meta = _StoredMeta(shards, commit, stored) if stored and numbers else None

            def load(shard: int, meta: _StoredMeta | None = meta) -> pa.Table:
                index = shards.table(shard, extra)
                found = meta.of(shard, index["key"]) if meta else {}
                found = {n: _in_frames(c, index) for n, c in found.items()}
                columns = [found.get(f.name) or _column(shards, shard, index, f) for f in schema]
                return pa.table(columns, schema=schema)

            threads = 32 if shards.store.remote else 4
            with closing(map_ahead(load, numbers, threads=threads)) as tables:
                yield from tables


def _in_frames(column: pa.ChunkedArray, index: pa.Table) -> Any:
    """Point the references to attachments at their records. Any other column stays as it is."""
    if column.type != REFERENCE:
        return column
    listed = column.combine_chunks()
    # The running checksum serves as the version, since it changes with the attachment.
    places = (
        index[name].cast(pa.int64()).combine_chunks() for name in ("crc32c", "offset", "length")
    )
    fields = [listed.field("path"), listed.field("size"), *places]
    return pa.StructArray.from_arrays(fields, fields=list(REFERENCE), mask=listed.is_null())


def _column(shards: Shards, shard: int, index: pa.Table, field: pa.Field) -> Any:
    match field.name:
        case "dataset" | "path":
            text = shards.store.url if field.name == "dataset" else shards.name(shard)
            return pa.DictionaryArray.from_arrays(np.zeros(len(index), np.int32), [text])
        case "offset":
            return index["image_offset"]
        case "size":
            return index["image_length"]
        case "version":  # half of the content hash
            digests = index["content_hash"].chunk(0).buffers()[1]
            return np.frombuffer(digests, "<i8", 2 * len(index))[::2]
        case "note":
            return index["note"].dictionary_encode()
        case name if name in PLAIN_COLUMNS:
            return index[name].cast(field.type)
    return pa.nulls(len(index), field.type)  # a meta column that only other commits have


class _StoredMeta:
    """One commit's meta columns. Its key table has them by key, and they are wanted by shard.

    A shard's rows there are in the order of its sorted keys, part by part, so the table's own
    keys, which are most of its bytes, need not be loaded.
    """

    def __init__(self, shards: Shards, commit: Commit, names: list[str]) -> None:
        check_key_tables(shards.store, [commit])
        parts = []
        for rows in commit_keys(shards.store, commit, ["split", "shard", *names]):
            ours = pc.and_(pc.equal(rows["split"], shards.split), rows["shard"].is_valid())
            parts.append(rows.drop_columns("split").filter(ours))
        self._rows = pa.concat_tables(parts).combine_chunks()
        numbers = self._rows["shard"].to_numpy()
        self._order = pc.sort_indices(self._rows["shard"]).to_numpy()
        self._starts = np.append(0, np.bincount(numbers, minlength=len(shards.entries)).cumsum())
        self._shards, self._commit = shards, commit
        # An append has no column for the meta that its source lacked.
        self._names = [name for name in names if name in self._rows.column_names]

    def of(self, shard: int, keys: pa.ChunkedArray) -> dict[str, Any]:
        by_key = self._order[self._starts[shard] : self._starts[shard + 1]]
        if len(by_key) != len(keys):
            raise DamagedDataset(
                f"The key table and the index of {self._shards.name(shard)} disagree. Run "
                f"`shardkit repair {shlex.quote(self._shards.store.url)}`."
            )
        rows = np.empty_like(by_key)
        order = pc.sort_indices(keys).to_numpy()
        if (parts := len(self._commit.keys)) > 1:
            part = part_of(hashes(keys, self._commit.options["seed"]), parts)
            order = order[part[order].argsort(kind="stable")]
        rows[order] = by_key
        return {name: self._rows[name].take(rows) for name in self._names}
