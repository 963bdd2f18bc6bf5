"""Reading a commit's source again: which file each record came from, and what it gives today."""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from shardkit import images
from shardkit.errors import DamagedDataset, ShardkitError, StorageError
from shardkit.format.keys import schema as key_schema
from shardkit.format.manifest import Commit
from shardkit.options import PackOptions
from shardkit.planning import recorded_options
from shardkit.planning.balance import shuffled
from shardkit.reading.key_tables import commit_keys
from shardkit.sources import columns
from shardkit.sources.containers import opening
from shardkit.sources.containers.members import with_places
from shardkit.sources.containers.names import NO_ROOT, format_of
from shardkit.storage import Access, Stat, Store, open_store, relative_to, unescape_name
from shardkit.storage.threads import map_ahead
from shardkit.upkeep.repair.staging import CannotRebuild
from shardkit.writing.annotating import Annotator, Verdict, without_versions
from shardkit.writing.fetching import fetch_rows

Place = tuple[str, int]
"""A split, and the number of a shard in it."""


def rows_of(store: Store, commit: Commit, places: Collection[Place]) -> dict[Place, pa.Table]:
    """Return these shards' rows of the key table, each in stored order, from one scan."""
    splits = sorted({split for split, _ in places})
    wanted = pa.array([number * len(splits) + splits.index(split) for split, number in places])

    def codes(rows: pa.Table) -> pa.ChunkedArray:
        """Make one number of each row's split and shard, as in `wanted`."""
        split = pc.index_in(rows["split"], pa.array(splits))
        return pc.add(pc.multiply(rows["shard"].cast(pa.int64()), len(splits)), split)

    table = pa.concat_tables(
        rows.filter(pc.is_in(codes(rows), wanted)) for rows in commit_keys(store, commit)
    )
    # A key table is sorted by key. The commit's seed gives the order within a shard.
    order = shuffled(columns.hashes(table["key"], commit.options["seed"]))
    code = codes(table).to_numpy()[order]
    by_shard = code.argsort(kind="stable")
    table, code = table.take(order[by_shard]), code[by_shard]
    return {
        place: table[code.searchsorted(one) : code.searchsorted(one, "right")]
        for place, one in zip(places, wanted.to_pylist(), strict=True)
    }


def _marks(rows: pa.Table, name: str) -> pa.ChunkedArray:
    text = pa.large_string()
    return pc.binary_join_element_wise(rows["version"].cast(text), rows[name], pa.scalar(" ", text))


@dataclass(frozen=True)
class CommitSource:
    """A commit's source, at the place where it lies now."""

    commit: Commit
    root: str
    access: Access

    def records(self, rows: pa.Table, meta: Mapping[str, str]) -> Generator[tuple[Verdict, bytes]]:
        """Yield each row's verdict, and its encoded meta with the attachments as they are today."""
        annotator = Annotator(self.commit.root, self.access, meta, self.commit.options)
        try:
            with closing(self.verdicts(rows)) as verdicts:
                yield from annotator.moved_to(self.root).records(without_versions(rows), verdicts)
        except (DamagedDataset, StorageError) as error:
            raise CannotRebuild(f"the source cannot be read: {error}".rstrip(".")) from error

    def verdicts(self, rows: pa.Table) -> Generator[Verdict]:
        """Yield what a pack would make of each row's file today."""
        if self.root == NO_ROOT:
            raise CannotRebuild(
                "its images came as bytes, from no file. Restore it from a copy, or give --source "
                "a folder with a file for each key"
            )
        if self._members is not None:
            rows = self._placed(rows)
        elif self.commit.kind != "dataset":
            # A copy or a `touch` changes versions. The caller's checksum judges the content.
            rows = columns.with_column(rows, "version", pa.repeat(0, len(rows)))
        elif rows["offset"].null_count:
            raise CannotRebuild(f"the key table no longer says where in {self.root} its images lie")
        rules = recorded_options.image_rules(self.commit.options)
        batches = columns.slices(rows)
        try:
            with closing(fetch_rows(self.root, self.access, batches)) as files:
                for file in files:
                    yield images.judge(file, rules) if isinstance(file, bytes) else file
        except ShardkitError as error:
            raise CannotRebuild(f"the source cannot be read: {error}".rstrip(".")) from error

    def still_gives(self, rows: pa.Table, index: pa.Table) -> list[bool]:
        """Say for each row whether its file, at the row's version, gives the image in `index`."""
        same, rules = [False] * len(rows), recorded_options.image_rules(self.commit.options)
        there = np.flatnonzero(rows["version"].to_numpy())
        if not len(there):
            return same
        digests, notes = (index[name].to_pylist() for name in ("content_hash", "note"))
        rows = rows.take(there) if self._members is None else self._placed(rows.take(there))
        files = fetch_rows(self.root, self.access, columns.slices(rows))
        with suppress(ShardkitError), closing(files):  # what cannot be read stays unproven
            for row, file in zip(there.tolist(), files, strict=False):
                if isinstance(file, bytes) and notes[row]:
                    verdict = images.judge(file, rules)
                    file = verdict.data if isinstance(verdict, images.Accepted) else b""
                same[row] = isinstance(file, bytes) and xxh3_128_digest(file) == digests[row]
        return same

    def stats(self, keys: Sequence[str]) -> list[Stat | None]:
        """Return the size and version of each key's file: None for all that cannot be had."""
        if self.commit.kind == "dataset":
            return [None] * len(keys)
        try:
            members = self._members
        except CannotRebuild:
            return [None] * len(keys)
        if members is not None:
            asked = pa.table({"key": pa.array(keys, pa.large_string()), "version": [0] * len(keys)})
            found = self._placed(asked).select(["size", "version"]).to_pylist()
            return [Stat(**row) if row["size"] >= 0 else None for row in found]
        store = open_store(self.root, self.access)
        names = (unescape_name(key).decode(errors="surrogateescape") for key in keys)
        try:
            if store.remote:
                return list(map_ahead(store.stat, names, threads=32))
            return [store.stat(name) for name in names]
        except ShardkitError:
            return [None] * len(keys)

    def stand_in_rows(self, index: pa.Table) -> pa.Table:
        """Return what a lost key table said of these index rows, as far as the source tells it."""
        rows = index.select(["key", "label", "image_length"]).to_pylist()
        for row, stat in zip(rows, self.stats(index["key"].to_pylist()), strict=True):
            row["size"] = stat.size if stat else row["image_length"]
        return pa.Table.from_pylist(rows, key_schema({}))

    @cached_property
    def _members(self) -> pa.Table | None:
        """The listing of the archives or the like that hold the images, if any do."""
        commit, known = self.commit, {option.name for option in fields(PackOptions)}
        sources = [
            source
            if (below := relative_to(source, commit.root)) is None
            else f"{self.root}/{below}"
            for source in commit.source
        ]
        sources = [source.removesuffix("/") for source in sources]
        options = PackOptions(
            **{name: value for name, value in commit.options.items() if name in known},
            anonymous=self.access.anonymous,
            billing_project=self.access.billing_project,
        )
        if self.root != commit.root and format_of(self.root):  # given in full, as to `pack`
            sources, options = [self.root], replace(options, image_root=None)
        options = replace(options, image_root=options.image_root and self.root)
        try:
            return opening.by_key(commit.kind, sources, self.root, options)
        except ShardkitError as error:
            raise CannotRebuild(f"the source cannot be read: {error}".rstrip(".")) from error

    def _placed(self, rows: pa.Table) -> pa.Table:
        """Find each row's member: of several with its key, the one that has its version."""
        assert self._members is not None
        members = self._members.filter(pc.is_in(self._members["name"], rows["key"]))
        at = pc.coalesce(
            pc.index_in(_marks(rows, "key"), _marks(members, "name")),
            pc.index_in(rows["key"], members["name"]),
        )
        rows = columns.with_column(rows, "size", members["size"].take(at).fill_null(-1))
        return with_places(rows, members, at)

    def other_codecs(self) -> list[str]:
        return recorded_options.differences(self.commit.codecs, recorded_options.codecs())
