"""How a source stands against what earlier commits took from it: new, changed, gone."""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardkit import images
from shardkit.commit.job import Run
from shardkit.format.keys import ANY_SPLIT, EXCLUDED, NOT_IN_SOURCE
from shardkit.format.manifest import Commit, Manifest
from shardkit.planning import settings
from shardkit.planning.candidates import Candidates, Mask
from shardkit.reading.key_tables import check_key_tables, commit_keys
from shardkit.reading.shards import Shards
from shardkit.sources import columns
from shardkit.storage import relative_to
from shardkit.storage.names import escape_name
from shardkit.writing.fetching import fetch_rows

NEW, PACKED, SKIPPED, LEFT_OUT = range(4)

# A copy or a `touch` changes versions and not content. Up to this many are read to find out.
MAX_COMPARED = 200_000

_COLUMNS = ["key", "split", "label", "shard", "size", "version", "reason", "detail"]


@dataclass
class Known:
    """An item for each candidate."""

    state: NDArray[np.int8]
    changed: Mask  # its file, label or split is not the stored one
    gone: pa.Table  # keys that the same source had and no longer has
    caveat: str  # a sentence, if `changed` may hold files that are the same


def compare(run: Run, manifest: Manifest, found: Candidates, labels: NDArray[np.int32]) -> Known:
    """Match the candidates, whose label numbers are `labels`, against every key table.

    Candidates that an earlier --exclude named in advance are marked as excluded.
    """
    check_key_tables(run.job.store, manifest.commits)
    match = _Match(run, found, labels, list(manifest.splits))
    ours = settings.commits_of(manifest, run.job.sources, run.job.options) or manifest.commits
    for commit in manifest.commits:
        for stored in commit_keys(run.job.store, commit, _COLUMNS):
            match.add(stored, commit, count_gone=commit in ours and not run.options.append)
            if renamed := _under_root(stored, commit, run):
                match.add_renamed(renamed)
    state, changed = match.state, match.changed
    renamed_rows = (state == NEW) & (match.renamed != NEW)
    state[renamed_rows] = match.renamed[renamed_rows]

    unsure, twins = match.touched & ~changed, match.twins & ~match.elsewhere & (state == NEW)
    caveat = ""
    if unsure.sum() > MAX_COMPARED:
        caveat = (
            f" Of these, {unsure.sum():,} may only have been copied or touched: past "
            f"{MAX_COMPARED:,} such files, contents are not compared."
        )
    else:
        unsure &= ~_same_content(run, manifest, found, match.home, unsure)
    # Of very many, a sample is enough to stop an append that would pack them again.
    twins[np.flatnonzero(twins)[MAX_COMPARED:]] = False
    moved = match.elsewhere & (state == NEW) | _same_content(
        run, manifest, found, match.home, twins
    )
    state[moved], changed[moved] = PACKED, True

    if match.awaited.any():
        unpacked = (state == NEW) | (state == SKIPPED)
        found.leave_out(match.awaited & unpacked, EXCLUDED, "named by an earlier --exclude")
    repeated = pa.concat_tables([_NO_KEYS, *match.gone])
    gone = repeated.group_by(["split", "key"], use_threads=False).aggregate([])
    return Known(state, changed | unsure, gone.sort_by("key"), caveat)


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


_NO_KEYS = pa.schema([("split", pa.string()), ("key", pa.large_string())]).empty_table()


class _Match:
    """Later commits overrule earlier ones."""

    def __init__(
        self, run: Run, found: Candidates, labels: NDArray[np.int32], stored_splits: list[str]
    ) -> None:
        self._run, self._found, self._labels, self._splits = run, found, labels, stored_splits
        self._keys = found.table["key"].chunk(0)
        self._size, self._version = (found.table[n].to_numpy() for n in ("size", "version"))
        self.state = np.zeros(len(found), np.int8)
        self.renamed = np.zeros(len(found), np.int8)  # the state of the same file under another key
        self.home = np.zeros((len(found), 2), np.int32)  # the split and shard of its record
        self.changed, self.touched, self.awaited = np.zeros((3, len(found)), bool)
        # It is packed in another split, or under another label: surely, and if the content agrees.
        self.elsewhere, self.twins = np.zeros((2, len(found)), bool)
        self.gone: list[pa.Table] = []

    def add(self, stored: pa.Table, commit: Commit, *, count_gone: bool) -> None:
        for split, part, rows, at in self._matches(stored):
            present = self._add_split(rows, part.take(at), split, commit)
            if count_gone:
                missing = part["size"].to_numpy() >= 0
                missing[at[present]] = False
                self.gone.append(part.filter(missing).select(["split", "key"]))

    def add_renamed(self, stored: pa.Table) -> None:
        """Recognise the very files that a commit took under another image root."""
        for split, part, rows, at in self._matches(stored):
            same = part.take(at)
            packed = columns.flags(same["shard"].is_valid())
            excluded = columns.flags(pc.equal(same["reason"], EXCLUDED))
            untouched = self._size[rows] == same["size"].to_numpy()
            untouched &= self._version[rows] == same["version"].to_numpy()
            alike = self._in_split(rows, split) & (self._labels[rows] == same["label"].to_numpy())
            self.awaited[rows[excluded]] = True
            self.elsewhere[rows[untouched & packed & ~alike]] = True
            self.renamed[rows[untouched & packed & alike]] = PACKED
            failed = rows[untouched & ~packed & ~excluded & alike]
            self.renamed[failed[self.renamed[failed] == NEW]] = SKIPPED

    def _matches(self, stored: pa.Table) -> Iterator[tuple[str, pa.Table, Any, Any]]:
        """Yield each split, its stored rows, the candidates with such a key, and their rows."""
        # Both sides are sorted, so only one stretch of the candidates can match.
        text = pa.LargeStringScalar.as_py
        start = bisect_left(self._keys, stored["key"][0].as_py(), key=text)
        stop = bisect_right(self._keys, stored["key"][-1].as_py(), key=text)
        for split in pc.unique(stored["split"]).to_pylist():
            part = stored.filter(pc.equal(stored["split"], split))
            at = pc.index_in(self._keys[start:stop], part["key"]).fill_null(-1).to_numpy()
            yield split, part, np.flatnonzero(at >= 0) + start, at[at >= 0]

    def _in_split(self, rows: Any, split: str) -> Mask:
        splits = self._found.splits
        return np.asarray(
            self._found.split[rows] == (splits.index(split) if split in splits else -1)
        )

    def _add_split(self, rows: Any, stored: pa.Table, split: str, commit: Commit) -> Mask:
        """Note what `stored` says of the candidates `rows`. Return which of them it describes."""
        here, source = self._in_split(rows, split), self._run.source
        awaited = columns.flags(pc.equal(stored["detail"], NOT_IN_SOURCE))
        self.awaited[rows[awaited & (here | (split == ANY_SPLIT))]] = True

        packed = columns.flags(stored["shard"].is_valid())
        excluded = columns.flags(pc.equal(stored["reason"], EXCLUDED))
        same_size = self._size[rows] == stored["size"].to_numpy()
        same_version = self._version[rows] == stored["version"].to_numpy()
        same_label = self._labels[rows] == stored["label"].to_numpy()
        if (commit.kind == "dataset") != (source.kind == "dataset"):
            same_size |= packed  # one is a file's size and one a record's, so content must tell
        strayed = ~here & packed & same_size
        if commit.root == source.root:
            self.elsewhere[rows[strayed & same_version]] = True
        if commit.root == source.root or not self._run.options.split_name:
            self.twins[rows[strayed]] = True
        if packed.any():
            own = packed & (here | strayed & (self.state[rows] != PACKED))
            self.home[rows[own], 0] = self._splits.index(split)
            self.home[rows[own], 1] = stored["shard"].fill_null(0).to_numpy()[own]

        # A file that is gone is not a changed one: its record stays.
        absent = self._size[rows] < 0
        here &= ~awaited
        state = np.where(packed, PACKED, np.where(excluded, LEFT_OUT, SKIPPED))
        self.state[rows[here]] = state[here]
        # It was skipped for not being as listed, so nothing is known of the file that is there.
        unread = columns.flags(pc.is_in(stored["reason"], pa.array(["changed", "missing"])))
        same_file = absent | same_size & ~unread
        self.changed[rows[here]] = (~excluded & ~(same_file & same_label))[here]
        self.touched[rows[here]] = (packed & ~same_version & ~absent)[here]
        return np.asarray(here & ~absent)


def _same_content(
    run: Run, manifest: Manifest, found: Candidates, home: NDArray[np.int32], asked: Mask
) -> Mask:
    """Return which of the `asked` files give the image that is stored under their key at `home`."""
    same, rows = np.zeros(len(found), bool), np.flatnonzero(asked)
    rows = rows[np.lexsort(home[rows].T)]
    table, splits = found.table.take(rows), list(manifest.splits)
    files = fetch_rows(run.source.root, run.options.access, [table])
    place, stored = None, {}
    for row, key, data in zip(rows, table["key"].to_pylist(), files, strict=True):
        if place != (here := (splits[home[row, 0]], int(home[row, 1]))):
            place, stored = here, _stored_hashes(run, manifest, *here)
        same[row] = isinstance(data, bytes) and key in stored and _gives(data, *stored[key])
    return same


def _stored_hashes(
    run: Run, manifest: Manifest, split: str, shard: int
) -> dict[str, tuple[bytes, images.ImageRules | None]]:
    """Return each record's content hash, and the rules that converted it if any did."""
    commit = next(c for c in manifest.commits if shard in manifest.added(c.version, split))
    rules = settings.image_rules(settings.shaped_by(commit))
    index = Shards(run.job.store, manifest, split).table(shard, ["content_hash", "note"])
    listed = (index[name].to_pylist() for name in ("key", "content_hash", "note"))
    return {
        key: (digest, rules if note else None) for key, digest, note in zip(*listed, strict=True)
    }


def _gives(data: bytes, digest: bytes, rules: images.ImageRules | None) -> bool:
    if xxhash.xxh3_128_digest(data) == digest:
        return True
    verdict = images.judge(data, rules) if rules else None
    return isinstance(verdict, images.Accepted) and xxhash.xxh3_128_digest(verdict.data) == digest
