"""How a source differs from the dataset that it is packed into.

The caller streams the dataset's key tables through a `Comparison`, a batch at a time, so memory
does not grow with the dataset. Key tables settle most images. Two questions need the files
themselves, and the caller reads those and hands the answers back:

    comparison = Comparison(...)
    for commit, rows in key_tables:
        comparison.add(commit, rows)
    comparison.conclude(
        same=...,    # which of `comparison.maybe_same()` give the record that is stored
        usable=...,  # which of `comparison.maybe_usable()` would be accepted now
    )

Its `differences` are counts and a few keys, which add up over the parts of a source. From their
sum, `require_same` refuses any difference, and `check_append` those that an append cannot take.
"""

from __future__ import annotations

import shlex
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.format.annotation_columns import GEOMETRY, WRONG_SIZE, attachments
from shardkit.format.keys import ANY_SPLIT, EXCLUDED, META_PREFIX, NOT_IN_SOURCE
from shardkit.format.manifest import Commit, Manifest
from shardkit.options import PackOptions
from shardkit.planning import label_sets
from shardkit.planning.candidates import Candidates, Mask, in_one_piece
from shardkit.planning.class_checks import BySplit, gather_labels
from shardkit.planning.tally import Keys
from shardkit.sources import columns
from shardkit.sources.base import Source
from shardkit.text import counted, some

# What the dataset has done with a candidate.
NEW, PACKED, SKIPPED, KEPT_OUT = range(4)

# A copy or a `touch` changes versions and not content. Up to this many are read to find out.
MAX_COMPARED = 200_000

# The differences. The first six end a sentence such as "3 new", as those in other values do.
_NEW, _CHANGED, _GONE = "new", "changed", "gone"
_USABLE = "skipped before and usable now"
_TO_DROP = "stored, but named by --exclude"
_STILL_EXCLUDED = "excluded, but not by this --exclude"
_UNCOMPARED, _APPENDABLE, NEWLY_EXCLUDED = "uncompared", "appendable", "newly excluded"

Differences = Mapping[str, Keys]

_MAX_GONE = 1_000_000  # keys held at once, to count one that two commits name only once

_COLUMNS = ["key", "split", "label", "shard", "size", "version", "reason", "detail", "group"]


def wanted_columns(base: Manifest) -> list[str]:
    """Return what `Comparison.add` needs of a key table."""
    return _COLUMNS + [META_PREFIX + name for name in base.meta]


class Comparison:
    """Each array has an item for each candidate. Later commits overrule earlier ones."""

    def __init__(
        self,
        found: Candidates,
        labels: NDArray[np.int32],
        base: Manifest,
        source: Source,
        options: PackOptions,
        codecs: Mapping[str, str],
    ) -> None:
        """`labels` are the candidates' label numbers, and `codecs` this run's versions."""
        self._found, self._labels, self._base = found, labels, base
        self._source, self._options, self._codecs = source, options, codecs
        self._keys = in_one_piece(found.table["key"])
        self._size, self._version = (found.table[n].to_numpy() for n in ("size", "version"))
        self.stored_labels: BySplit = {}

        def unset() -> Mask:
            return np.zeros(len(found), bool)

        self._state = np.zeros(len(found), np.int8)
        self._state_by_old_key = np.zeros(len(found), np.int8)
        self._stored_at = np.zeros((len(found), 2), np.int32)  # a split's position, and a shard
        self._changed = unset()  # its file, label or split is not the stored one
        self._touched = unset()  # packed, and its file has the same size but another version
        self._moved = unset()  # this very file is packed, in another split or under another label
        self._maybe_moved = unset()  # another split has a record of this key and size
        self._usable = unset()  # skipped for a reason that may no longer hold
        self._excluded_before = unset()
        self._named_now = found.left_out_as(EXCLUDED)
        self._other_values: dict[str, Mask] = {}  # in a group or meta column, by a description
        self._gone: list[pa.Table] = []
        self._gone_count, self._uncompared = Keys(), 0

    def add(self, commit: Commit, stored: pa.Table, *, same_source: bool) -> None:
        """Take a batch of a key table. The keys of the `same_source` must all still be there."""
        if self._options.append:
            pairs = label_sets.by_label(stored) if self._options.multi_label else stored
            gather_labels(pairs, self.stored_labels, {})
        for split, part, rows, at in self._matches(stored):
            present = self._compare(rows, part.take(at), split, commit)
            if same_source and not self._options.append:
                missing = part["size"].to_numpy() >= 0
                missing[at[present]] = False
                if missing.any():
                    self._gone.append(part.filter(missing).select(["split", "key"]))
        if sum(map(len, self._gone)) > _MAX_GONE:
            self._count_gone()

    def add_renamed(self, stored: pa.Table) -> None:
        """Take a batch that was packed under another image root, with its keys as they are now."""
        for split, part, rows, at in self._matches(stored):
            same = part.take(at)
            packed = columns.flags(same["shard"].is_valid())
            excluded = columns.flags(pc.equal(same["reason"], EXCLUDED))
            untouched = self._size[rows] == same["size"].to_numpy()
            untouched &= self._version[rows] == same["version"].to_numpy()
            alike = self._in_split(rows, split) & (self._labels[rows] == same["label"].to_numpy())
            self._excluded_before[rows[excluded]] = True
            self._moved[rows[untouched & packed & ~alike]] = True
            self._state_by_old_key[rows[untouched & packed & alike]] = PACKED
            failed = rows[untouched & ~packed & ~excluded & alike]
            self._state_by_old_key[failed[self._state_by_old_key[failed] == NEW]] = SKIPPED

    def maybe_same(self) -> Iterator[tuple[str, int, NDArray[np.intp]]]:
        """Yield a split, a shard, and the candidates whose content may be that of its records."""
        touched = np.flatnonzero(self._touched & ~self._changed)
        # Of very many, a sample is enough to stop an append that would pack them again.
        rows = np.flatnonzero(self._maybe_moved & ~self._moved & self._is_new())[:MAX_COMPARED]
        if len(touched) <= MAX_COMPARED:
            rows = np.concatenate([rows, touched])
        rows = rows[np.lexsort(self._stored_at[rows].T)]
        places, splits = self._stored_at[rows], list(self._base.splits)
        for group in np.split(rows, np.flatnonzero(np.diff(places, axis=0).any(axis=1)) + 1):
            if len(group):
                split, shard = self._stored_at[group[0]].tolist()
                yield splits[split], shard, group

    def maybe_usable(self) -> NDArray[np.intp]:
        """Return the skipped images to judge again. An append tries them all anyway."""
        doubtful = self._usable & ~self._changed & (self._found.reason < 0)
        return np.flatnonzero(doubtful)[: 0 if self._options.append else MAX_COMPARED]

    def conclude(self, same: Mask, usable: Mask) -> None:
        """Take the answers, and leave out the candidates that an earlier --exclude named."""
        touched = self._touched & ~self._changed
        if touched.sum() > MAX_COMPARED:
            self._uncompared = int(touched.sum())
        moved = (self._moved | same) & self._is_new()
        state = self._state = np.where(self._state == NEW, self._state_by_old_key, self._state)
        state[moved] = PACKED
        self._changed |= moved | touched & ~same
        self._usable = usable
        self._excluded_before &= (state == NEW) | (state == SKIPPED)
        if self._excluded_before.any():
            self._found.leave_out(self._excluded_before, EXCLUDED, "named by an earlier --exclude")

    def differences(self) -> dict[str, Keys]:
        found, state = self._found, self._state
        kept_out = (state == KEPT_OUT) | self._excluded_before
        to_drop = (state == PACKED) & self._named_now
        changed = self._changed & ~to_drop
        if self._options.append:  # it tries a skipped image again, whatever has changed
            changed &= state == PACKED
        new = (state == NEW) & ~found.left_out_as(EXCLUDED)
        rows = {
            _NEW: new,
            _CHANGED: changed,
            _USABLE: self._usable,
            _TO_DROP: to_drop,
            _STILL_EXCLUDED: kept_out & ~self._named_now & bool(self._options.exclude),
            _APPENDABLE: new | self._usable | changed & (state == SKIPPED),
            NEWLY_EXCLUDED: self._named_now & ~kept_out,
            **{what: rows & ~changed for what, rows in self._other_values.items()},
        }
        self._count_gone()
        counts = {_GONE: self._gone_count, _UNCOMPARED: Keys(self._uncompared)}
        return {what: found.few(its) for what, its in rows.items()} | counts

    def choose_for_append(self) -> tuple[Mask, Mask]:
        """Return the candidates that the commit should hold, and those that it tries again."""
        retry = (self._state == SKIPPED) & (self._found.reason < 0)
        newly_excluded = (self._state == SKIPPED) & self._found.left_out_as(EXCLUDED)
        return retry | newly_excluded | (self._state == NEW), retry

    def _count_gone(self) -> None:
        if self._gone:
            gone, self._gone = pa.concat_tables(self._gone), []
            gone = gone.group_by(["split", "key"], use_threads=False).aggregate([]).sort_by("key")
            self._gone_count += Keys(len(gone), tuple(gone["key"][:4].to_pylist()))

    def _is_new(self) -> Mask:
        return np.asarray((self._state == NEW) & (self._state_by_old_key == NEW))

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

    def _compare(self, rows: Any, stored: pa.Table, split: str, commit: Commit) -> Mask:
        """Compare the candidates `rows` with the stored rows of their keys, all of one split.

        Return which of the stored rows still have their file in the source.
        """

        def skipped_as(*reasons: str) -> Mask:
            return columns.flags(pc.is_in(stored["reason"], pa.array(reasons)))

        here, source = self._in_split(rows, split), self._source
        in_advance = columns.flags(pc.equal(stored["detail"], NOT_IN_SOURCE))
        self._excluded_before[rows[in_advance & (here | (split == ANY_SPLIT))]] = True

        packed, excluded = columns.flags(stored["shard"].is_valid()), skipped_as(EXCLUDED)
        same_size = self._size[rows] == stored["size"].to_numpy()
        same_version = self._version[rows] == stored["version"].to_numpy()
        same_label = self._labels[rows] == stored["label"].to_numpy()
        if self._options.multi_label:
            now = self._found.table[label_sets.STORED].take(rows)
            same_label = ~(packed & _unequal(now, stored[label_sets.STORED]))
        if (commit.kind == "dataset") != (source.kind == "dataset"):
            same_size |= packed  # one is a file's size and one a record's, so content must tell

        in_other_split = ~here & packed & same_size
        if commit.root == source.root:
            self._moved[rows[in_other_split & same_version]] = True
        if commit.root == source.root or not self._options.split_name:
            self._maybe_moved[rows[in_other_split]] = True
        if packed.any():
            own = packed & (here | in_other_split & (self._state[rows] != PACKED))
            self._stored_at[rows[own], 0] = list(self._base.splits).index(split)
            self._stored_at[rows[own], 1] = stored["shard"].fill_null(0).to_numpy()[own]

        here &= ~in_advance
        absent = self._size[rows] < 0  # that counts as gone, not as changed
        # An image's attachments count as part of its file.
        for name in (META_PREFIX + name for name in attachments(self._found.meta)):
            if name in stored.column_names:
                pair = self._found.table[name].take(rows), stored[name]
                same_size &= _same_field("size", *pair)
                same_version &= _same_field("version", *pair)
        # A file that was skipped as changed or missing was never read, so it cannot be the same.
        same_file = absent | same_size & ~skipped_as("changed", "missing")
        changed = ~excluded & ~(same_file & same_label)
        # The same codecs would skip the same file again, but permissions can change unseen,
        # and so can the size that annotations give.
        usable = ~same_version | (commit.codecs != self._codecs)
        usable |= skipped_as("unreadable", WRONG_SIZE, GEOMETRY)
        # An image that crashed the decoder would crash this process, so it is not judged here.
        crashed = skipped_as("decoder_failure")
        changed |= crashed & ~same_version & ~absent

        at = rows[here]
        self._state[at] = np.where(packed, PACKED, np.where(excluded, KEPT_OUT, SKIPPED))[here]
        self._changed[at] = changed[here]
        self._touched[at] = (packed & ~same_version & ~absent)[here]
        self._usable[at] = (usable & ~packed & ~excluded & ~crashed)[here]
        self._compare_values(rows[here & packed], stored.filter(here & packed))
        return np.asarray(here & ~absent)

    def _compare_values(self, rows: Any, stored: pa.Table) -> None:
        """Note where the group or a meta column of packed images is not as stored."""
        table = self._found.table
        for name in sorted({*table.column_names, *stored.column_names}):
            if not len(rows) or not (name == "group" or name.startswith(META_PREFIX)):
                continue
            if name == label_sets.STORED and self._options.multi_label:
                continue
            meta = f"meta column {name.removeprefix(META_PREFIX)}"
            if name not in table.column_names:
                what, differs = f"without the stored {meta}", columns.flags(stored[name].is_valid())
            elif name not in stored.column_names:
                now = table[name].take(rows)
                what, differs = f"with the new {meta}", columns.flags(now.is_valid())
            elif name.removeprefix(META_PREFIX) in attachments(self._found.meta):
                continue  # compared with the file
            else:
                what = f"with another value in the {meta}"
                differs = _unequal(table[name].take(rows), stored[name])
            if differs.any():
                what = "in another group" if name == "group" else what
                self._other_values.setdefault(what, np.zeros(len(table), bool))[rows] |= differs


def _same_field(name: str, now: pa.ChunkedArray, stored: pa.ChunkedArray) -> Mask:
    one, other = (pc.struct_field(side, name).fill_null(-1).to_numpy() for side in (now, stored))
    return np.asarray(one == other)


def require_same(
    found: Differences, dest: str, options: PackOptions, lacking_classes: Sequence[str]
) -> None:
    """Raise unless packing the source would give what the dataset holds."""
    kinds = [_NEW, _CHANGED, _GONE, _USABLE, _TO_DROP, _STILL_EXCLUDED, *_in_values(found)]
    parts = _described(found, kinds)
    if lacking_classes:
        classes = counted(len(lacking_classes), "class", "classes")
        parts.append(f"{classes} that it lacks ({some(lacking_classes)})")
    if not parts:
        return
    way = "Pack into a new folder: --append adds images, but never changes a stored one."
    if found[_APPENDABLE]:
        way = "Add images with --append, or pack into a new folder."
    if found[_TO_DROP]:
        command = shlex.join(["shardkit", "pack", dest, "NEW", "--exclude", str(options.exclude)])
        way += f" To drop images without reading the source, run `{command}`."
    raise ShardkitError(
        f"{dest} holds a finished dataset, and the source differs from it: "
        f"{'; '.join(parts)}.{_caveat(found)} Nothing was changed. {way}"
    )


def check_append(found: Differences, options: PackOptions) -> list[str]:
    """Raise if stored keys now stand for other images. Return warnings of what is not taken."""
    warnings = []
    if late := found[_TO_DROP]:
        warnings.append(
            f"--exclude cannot remove records that are stored already: {late}. To drop them, pack "
            "this dataset into a new one with --exclude."
        )
    if clash := found[_CHANGED]:
        what = (
            f"{counted(clash.count, 'key')} in the dataset now stand for another file, label or "
            f"split: {clash}.{_caveat(found)}"
        )
        if not options.keep_stored:
            raise ShardkitError(
                f"Nothing was appended. {what} If these are different images, give an "
                "--image-root further up, so that their keys differ. To keep the stored "
                "records and add only new keys, use --keep-stored."
            )
        warnings.append(f"{what} The stored records were kept.")
    if parts := _described(found, _in_values(found)):
        warnings.append(
            "Stored records keep their meta and groups, though the source has "
            f"{'; '.join(parts)}. To take these, pack into a new folder."
        )
    return warnings


def _in_values(found: Differences) -> list[str]:
    """Return the differences in a group or a meta column."""
    others = (_NEW, _CHANGED, _GONE, _USABLE, _TO_DROP, _STILL_EXCLUDED)
    return [
        what for what in found if what not in (*others, _UNCOMPARED, _APPENDABLE, NEWLY_EXCLUDED)
    ]


def _described(found: Differences, kinds: Sequence[str]) -> list[str]:
    return [f"{found[what].count:,} {what} ({found[what]})" for what in kinds if found[what]]


def _caveat(found: Differences) -> str:
    if not found[_UNCOMPARED]:
        return ""
    return (
        f" Of these, {found[_UNCOMPARED].count:,} may only have been copied or touched: past "
        f"{MAX_COMPARED:,} such files, contents are not compared."
    )


def _unequal(now: pa.ChunkedArray, stored: pa.ChunkedArray) -> Mask:
    if now.cast(stored.type).equals(stored):
        return np.zeros(len(now), bool)
    # As text, because Arrow cannot compare lists row by row, and NaN does not equal itself.
    pairs = zip(now.to_pylist(), stored.to_pylist(), strict=True)
    return np.array([repr(one) != repr(other) for one, other in pairs], bool)
