"""The reading behind a pack into an existing dataset: its key tables, and a few source files.

`planning/comparison.py` decides what to read and what it means.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardkit import images
from shardkit.format.annotation_columns import attachments
from shardkit.format.manifest import Commit, Manifest
from shardkit.planning import recorded_options
from shardkit.planning.candidates import Candidates, Mask
from shardkit.planning.comparison import Comparison, wanted_columns
from shardkit.planning.selection import Selection
from shardkit.reading.index import Block
from shardkit.reading.key_tables import check_key_table, key_batches
from shardkit.reading.shards import Shards
from shardkit.stages.job import Run
from shardkit.storage import escape_name, relative_to
from shardkit.writing.annotating import Annotator
from shardkit.writing.fetching import fetch_rows


class StoredRows(NamedTuple):
    """Rows of a commit's key table, in key order."""

    commit: Commit
    rows: pa.Table
    renamed: bool  # they have the keys that their files have under this run's image root


def stored_rows(run: Run, base: Manifest) -> Iterator[StoredRows]:
    for commit in base.commits:
        for name in commit.key_tables:
            yield from table_rows(run, base, commit, name)


def table_rows(run: Run, base: Manifest, commit: Commit, name: str) -> Iterator[StoredRows]:
    store, table = run.job.store, commit.key_tables[name]
    check_key_table(store, name, table)
    for rows in key_batches(store, name, table, wanted_columns(base)):
        yield StoredRows(commit, rows, renamed=False)
        if renamed := _under_root(rows, commit, run):
            yield StoredRows(commit, renamed, renamed=True)


def compare(
    run: Run, base: Manifest, selection: Selection, stored: Iterable[StoredRows]
) -> Comparison:
    """Match a part's images against the stored rows, which come oldest commit first."""
    found, comparison = selection.found, selection.comparison(base)
    ours = recorded_options.commits_of(base, run.job.sources, run.job.options) or base.commits
    for commit, rows, renamed in stored:
        if renamed:
            comparison.add_renamed(rows)
        else:
            comparison.add(commit, rows, same_source=commit in ours)
    comparison.conclude(_same(run, base, found, comparison), _usable(run, found, comparison))
    return comparison


def _under_root(stored: pa.Table, commit: Commit, run: Run) -> pa.Table | None:
    """Return the rows with the keys that their files have now, if the root has moved up or down."""
    if commit.root == run.source.root or "dataset" in (commit.kind, run.source.kind):
        return None
    keys = stored["key"]
    if below := relative_to(commit.root, run.source.root):
        folder, slash = (pa.scalar(text, keys.type) for text in (_escaped(below), "/"))
        return stored.set_column(0, "key", pc.binary_join_element_wise(folder, keys, slash))
    if above := relative_to(run.source.root, commit.root):
        prefix = _escaped(above) + "/"
        stored = stored.filter(pc.starts_with(keys, prefix))
        return stored.set_column(0, "key", pc.utf8_slice_codeunits(stored["key"], len(prefix)))
    return None


def _escaped(folder: str) -> str:
    return escape_name(os.fsencode(folder))


def _same(run: Run, base: Manifest, found: Candidates, comparison: Comparison) -> Mask:
    """Return the doubtful files that give the image which is stored under their key."""
    same, shards = np.zeros(len(found), bool), list(comparison.maybe_same())
    tables = (found.table.take(rows) for _, _, rows in shards)
    with closing(fetch_rows(run.source.root, run.options.access, tables)) as files:
        for split, shard, rows in shards:
            stored = _stored_hashes(run, base, split, shard)
            for row, key in zip(rows, found.table["key"].take(rows).to_pylist(), strict=True):
                data = next(files)
                same[row] = isinstance(data, bytes) and key in stored and _gives(data, *stored[key])
            if attachments(found.meta):
                rows = rows[same[rows]]
                same[rows] = _same_attachments(
                    run, found, rows, Shards(run.job.store, base, split), shard
                )
    return same


def _same_attachments(
    run: Run, found: Candidates, rows: NDArray[np.intp], shards: Shards, shard: int
) -> list[bool]:
    """Compare these rows' attachments with those of their records, which are all in one shard."""
    table, index = found.table.take(rows), shards.index(shard)
    places = pc.index_in(table["key"], index.keys.cast(pa.large_string())).to_pylist()
    stored = shards.read(Block(index, place, place + 1) for place in places)
    with closing(stored), closing(_annotator(run, found).files(table)) as attached:
        return [
            isinstance(files, dict) and all(record.meta.get(n, f) == f for n, f in files.items())
            for files, (record,) in zip(attached, stored, strict=True)
        ]


def _annotator(run: Run, found: Candidates) -> Annotator:
    options = recorded_options.recorded(run.options)
    return Annotator(run.source.root, run.options.access, found.meta, options)


def _usable(run: Run, found: Candidates, comparison: Comparison) -> Mask:
    """Return the skipped images that a pack would accept now."""
    usable, rows = np.zeros(len(found), bool), comparison.maybe_usable()
    rules = recorded_options.image_rules(recorded_options.recorded(run.options))
    table = found.table.take(rows)
    files = fetch_rows(run.source.root, run.options.access, [table])
    verdicts = (images.judge(data, rules) if isinstance(data, bytes) else data for data in files)
    records = _annotator(run, found).records(table, verdicts)
    usable[rows] = [isinstance(verdict, images.Accepted) for verdict, _ in records]
    return usable


def _stored_hashes(
    run: Run, manifest: Manifest, split: str, shard: int
) -> dict[str, tuple[bytes, images.ImageRules | None]]:
    """Return each record's content hash, and the rules that converted it if any did."""
    commit = next(c for c in manifest.commits if shard in manifest.added(c.version, split))
    rules = recorded_options.image_rules(recorded_options.shaped_by(commit))
    index = Shards(run.job.store, manifest, split).table(shard, ["content_hash", "note"])
    listed = (index[name].to_pylist() for name in ("key", "content_hash", "note"))
    return {
        key: (digest, rules if note else None) for key, digest, note in zip(*listed, strict=True)
    }


def _gives(data: bytes, digest: bytes, rules: images.ImageRules | None) -> bool:
    """Tell whether a file is the stored image, as it is or once `rules` have converted it."""
    if xxhash.xxh3_128_digest(data) == digest:
        return True
    verdict = images.judge(data, rules) if rules else None
    return isinstance(verdict, images.Accepted) and xxhash.xxh3_128_digest(verdict.data) == digest
