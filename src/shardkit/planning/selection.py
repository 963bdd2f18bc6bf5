"""What a commit will hold: which images, with which labels, in which shards.

A `Selection` starts as all of a source's images and is narrowed in steps. The caller does any
reading between them:

    selection = Selection(inventory, source, options, base, listed_classes, exclusions)
    if selection.has_new_class_names():
        selection.drop_false_labels(earlier_exclusions)
    if options.stratify:
        selection.stratify(earlier_key_rows)
    if base:
        comparison = selection.comparison(base)
        ...  # see comparison.py
        selection.drop_stored(comparison)
    selection.finish()

It then gives the rows that each shard is written from, and the commit's key table.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format import annotation_columns, keys
from shardkit.format.keys import EXCLUDED
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.planning import balance, class_checks, label_sets, labels, recorded_options, stratify
from shardkit.planning.candidates import Candidates, Mask, candidates_of, named_rows
from shardkit.planning.comparison import Comparison
from shardkit.sources import columns
from shardkit.sources.base import BACKGROUND, TRAINING, Inventory, Source
from shardkit.text import counted, some

Exclusions = set[tuple[str, str]]  # a split or ANY_SPLIT, and a key


class Selection:
    def __init__(
        self,
        inventory: Inventory,
        source: Source,
        options: PackOptions,
        base: Manifest | None,
        listed_classes: list[str] | None,
        exclusions: Exclusions,
    ) -> None:
        """`base` is the dataset so far. The last two are what --classes and --exclude hold."""
        self._source, self._options, self._base = source, options, base
        self._rule = _fit_split_rule(options, inventory) if base else options
        self.found = found = candidates_of(inventory, self._rule)
        self.ignored, self._roles = inventory.ignored, inventory.roles
        self._updated = inventory.updated
        self._from_folders = inventory.from_folders or source.kind in ("folder", "glob")
        # Rows from a pipeline have no file whose hash could show that a rerun brings the same.
        self.fingerprint = found.fingerprint() if source.kind == "rows" else None

        # Exclusions that name no image are kept in the key table, for images that come later.
        self.future_exclusions: Exclusions = set()
        if options.exclude:
            rows, self.future_exclusions = named_rows(found, exclusions)
            found.leave_out(rows, EXCLUDED, "named by --exclude")
            found.warnings += not_in_source(self.future_exclusions)
        if not base:
            self.future_exclusions |= inventory.exclusions

        self._existing, self._listed = base.classes if base else [], listed_classes
        if options.multi_label:
            label_sets.adopt(found, first_commit=not base)
        labels.join_twins(found, listed_classes or self._existing or inventory.classes or ())
        if options.sort_classes and not self._existing:
            background = [BACKGROUND] * (options.first_label or 0)
            self._listed = background + sorted(set(found.labels).difference(background))
        elif inventory.classes and listed_classes is None and not self._existing:
            self._existing = [BACKGROUND] * _lacks_background(inventory.classes, options)
            self._listed = self._existing + inventory.classes

        self.known = 0  # images that earlier commits dealt with, and this one leaves alone
        self.classes: list[str] = []
        self.reading: dict[str, Any] = {}  # how the source was read, for the summary
        self.shards: list[balance.PlannedShard] = []
        self._label = np.zeros(0, np.int32)
        self._retry = np.zeros(len(found), bool)  # an earlier commit skipped it
        self._stored_labels: class_checks.BySplit = {}

    # The steps

    def has_new_class_names(self) -> bool:
        return bool(self._new_class_names())

    def drop_false_labels(self, earlier_exclusions: Exclusions) -> None:
        """Remove labels that name no class: a test set's -1, and some of excluded images."""
        found = self.found
        excluded = found.left_out_as(EXCLUDED)
        if earlier_exclusions:
            excluded |= named_rows(found, earlier_exclusions)[0]
        if "-1" in self._new_class_names():
            labels.unlabel_minus_ones(found, excluded, from_folders=self._from_folders)
        labels.unlabel_excluded(found, excluded, self._existing, self._listed)

    def stratify(self, earlier: Iterable[pa.Table]) -> None:
        """Apply --split to each class. `earlier` are the key rows that it has divided before."""
        if self._rule.split:
            numbers, multi = self._numbered()[1], bool(self._options.multi_label)
            rows, names = label_sets.pairs(self.found)
            stored = [label_sets.by_label(batch) if multi else batch for batch in earlier]
            stratify.divide(self.found, rows, numbers[names], stored, self._rule.split)

    def comparison(self, base: Manifest) -> Comparison:
        label, codecs = self._labelled(self._numbered()[1]), recorded_options.codecs()
        return Comparison(self.found, label, base, self._source, self._options, codecs)

    def drop_stored(self, comparison: Comparison) -> None:
        """Keep only the images that an append should try, or record as left out."""
        wanted, retry = comparison.choose_for_append()
        self.known = len(wanted) - int(wanted.sum())
        self.found.keep(wanted)
        self._retry, self._stored_labels = retry[wanted], comparison.stored_labels

    def finish(self) -> None:
        """Number the classes, check them, and deal the images into shards."""
        found, options = self.found, self._options
        classes, numbers = self._numbered()
        each = label_sets.one_label_each(found)
        if self._listed is None:
            if self._existing:
                class_checks.check_added_numbers(each, self._existing, classes)
            else:
                folders = self._from_folders and not options.label_pattern
                class_checks.check_numbering(
                    each, classes, numbers[each.label], from_folders=folders
                )
            if self._source.kind == "list":
                class_checks.check_split_words(each, self._existing, classes)
            class_checks.check_new_names(each, self._existing, classes)
        class_checks.check_splits(each, classes, numbers[each.label], self._stored_labels)
        self.reading = self._reading(each, classes, numbers)
        if self._updated:
            self.reading["updated"] = self._updated
        self.classes, self._label = classes, label = classes, self._labelled(numbers)
        if options.multi_label:
            found.table = found.table.drop_columns(label_sets.NAMED)
        others = annotation_columns.unfollowed(found.meta, multi_label=bool(options.multi_label))
        if others and options.resize:
            found.warnings.append(stale_meta_warning(others, "resized"))
        if (found.reason < 0).any():
            sizes = balance.record_sizes(found, classes, label, options.resize)
            recorded = recorded_options.recorded(options)
            self.shards = balance.plan_shards(found, sizes, recorded, self._base)

    # Instead of the last two steps, without --append

    def require_stored(self, comparison: Comparison, dest: str) -> None:
        """Raise unless the dataset holds what packing this source would give."""
        assert self._base
        found, stored = self.found, self._base.classes
        lacking: Iterable[str] = ()
        if self._listed is not None:
            lacking = self._listed[len(stored) :]
        elif self._base.version == 1:  # an append may write 7 for the class 007
            used = np.unique(found.label[(found.label >= 0) & (found.reason < 0)])
            lacking = sorted({found.labels[number] for number in used}.difference(stored))
        comparison.require_same(dest, list(lacking))

    # The result

    def images(self) -> dict[str, int]:
        """Count, by split, the images that the limit on skips is a share of."""
        return self._by_split(~self._retry & ~self.found.left_out_as(EXCLUDED))

    def skipped(self) -> dict[str, dict[str, int]]:
        """Count, by split and reason, the new images that are left out without being read."""
        counts: dict[str, dict[str, int]] = {}
        for reason in sorted(self.found.reasons):
            rows = self.found.left_out_as(reason) & ~self._retry
            for split, count in self._by_split(rows).items():
                counts.setdefault(split, {})[reason] = count
        return counts

    def examples(self) -> list[str]:
        """Name a few of the skipped images, for a message."""
        found = self.found
        rows = (found.reason >= 0) & ~self._retry & ~found.left_out_as(EXCLUDED)
        pairs = zip(found.keys(rows, 3), found.reason[rows], strict=False)
        return [f"{key}: {found.reasons[reason]}" for key, reason in pairs]

    def rows_to_write(self, rows: NDArray[np.int32]) -> pa.Table:
        """Return all that the writer needs to know of these rows of a shard."""
        table = self.found.table
        table = table.select([name for name in table.column_names if name != "detail"]).take(rows)
        plain = [
            field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
            for field in table.schema
        ]
        table = table.cast(pa.schema(plain)).append_column("label", pa.array(self._label[rows]))
        return table.append_column("retry", pa.array(self._retry[rows]))

    def key_table(self) -> Iterator[pa.Table]:
        """Yield the row groups of the key table, as it will be if the writer skips no image."""
        shard = np.full(len(self.found), -1, np.int32)
        for planned in self.shards:
            shard[planned.rows] = planned.number
        schema = keys.schema(self.found.meta)
        waiting = _exclusion_rows(self.future_exclusions, schema)
        for start in range(0, len(shard), keys.ROWS_PER_GROUP):
            at = slice(start, start + keys.ROWS_PER_GROUP)
            rows = _key_rows(self.found, at, self._label[at], shard[at], schema)
            if len(waiting):  # merge in those that sort before the end of this group
                due = pc.less_equal(waiting["key"], rows["key"][-1])
                rows = pa.concat_tables([rows, waiting.filter(due)]).sort_by("key")
                waiting = waiting.filter(pc.invert(due))
            yield rows
        if len(waiting):
            yield waiting

    def _new_class_names(self) -> set[str]:
        classes = self._existing if self._listed is None else self._listed
        return set(self.found.labels).difference(classes)

    def _numbered(self) -> tuple[list[str], NDArray[np.int32]]:
        """Return the dataset's classes after this commit, and the label of each found name.

        One more item follows those, so that the position -1, for no name, gives the label -1.
        """
        found, first = self.found, self._options.first_label or 0
        used = np.flatnonzero(np.bincount(label_sets.pairs(found)[1] + 1, minlength=1)[1:])
        names = [found.labels[number] for number in used]
        classes, numbers = labels.number_classes(names, self._existing, self._listed, first)
        lookup = np.full(len(found.labels) + 1, -1, np.int32)
        lookup[used] = numbers
        return classes, lookup

    def _labelled(self, numbers: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return each candidate's label. Several labels go into their meta column instead."""
        if self._options.multi_label:
            label_sets.store(self.found, numbers)
        return numbers[self.found.label]

    def _reading(self, each: Candidates, classes: list[str], numbers: Any) -> dict[str, Any]:
        """Return where each role came from, a few images, and the images by split and class."""
        found, options, roles = self.found, self._rule, dict(self._roles)
        if options.group_pattern:
            roles["group"] = (
                f"{roles.get('group', 'the key')}, by the pattern {options.group_pattern}"
            )
        if options.split_name:
            roles["split"] = "--split-name"
        elif options.split:
            divided = "--split" + ", in each class" * bool(options.stratify)
            roles["split"] = ", then ".join(filter(None, [roles.get("split"), divided]))
        counts, samples = {}, list[dict[str, Any]]()
        for number, split in enumerate(found.splits):
            label = numbers[each.label[(each.reason < 0) & (each.split == number)]]
            tally = np.bincount(label[label >= 0])
            if len(live := np.flatnonzero((found.reason < 0) & (found.split == number))):
                counts[split] = {classes[n]: int(tally[n]) for n in np.flatnonzero(tally)}
                for row in np.unique(live[[0, len(live) // 2, -1]]) if len(samples) < 9 else ():
                    names = [classes[n] for n in numbers[label_sets.of_row(found, row)] if n >= 0]
                    key = found.table["key"][row].as_py()
                    samples.append({"key": key, "split": split, "labels": names})
        return {"roles": roles, "samples": samples, "counts": counts}

    def _by_split(self, rows: Mask) -> dict[str, int]:
        counts = np.bincount(self.found.split[rows], minlength=len(self.found.splits)).tolist()
        return {split: n for split, n in zip(self.found.splits, counts, strict=True) if n}


def stale_meta_warning(meta: Iterable[str], how: str) -> str:
    return (
        f"Images are {how}, but the meta columns ({some(meta)}) stay as they are: any boxes or "
        "sizes in them describe the original files."
    )


def _fit_split_rule(options: PackOptions, inventory: Inventory) -> PackOptions:
    """Return the options under which the dataset's split rule fits this source."""
    options, table = replace(options, append=True), inventory.table
    own = columns.codes(table["split"])[1] if "split" in table.column_names else []
    if options.split and own and not set(own) & set(TRAINING):  # nothing for it to divide
        return replace(options, split=None, group_column=None, group_pattern=None)
    if options.group_column and "group" not in table.column_names:
        raise UsageError(
            f"The dataset keeps images of one {options.group_column} in one split, and this source "
            "has no such column. Give a list that has it, or choose the split with --split-name."
        )
    return options


def _lacks_background(classes: list[str], options: PackOptions) -> bool:
    if not options.first_label or classes[0] == BACKGROUND:
        return False
    if all(name.isdigit() for name in classes):
        raise UsageError("Integer labels are never renumbered: leave out --first-label.")
    return True


def not_in_source(exclusions: Exclusions) -> list[str]:
    """Warn of exclusions that name no image, which are often misspelled."""
    if not exclusions:
        return []
    return [
        f"--exclude has {counted(len(exclusions), 'key')} that the source lacks, such as "
        f"{some(sorted(key for _, key in exclusions))}. Keys are relative to the image root."
    ]


def _key_rows(
    found: Candidates,
    at: slice,
    label: NDArray[np.int32],
    shard: NDArray[np.int32],
    schema: pa.Schema,
) -> pa.Table:
    table = found.table[at]
    values = dict(zip(table.column_names, table.columns, strict=True))
    values.setdefault("path", values["key"])
    values["split"] = columns.named(found.split[at], found.splits)
    values["label"] = pa.array(label)
    values["shard"] = pa.array(shard, mask=shard < 0)
    values["reason"] = columns.named(found.reason[at], found.reasons)
    text = pa.large_string()
    usual = pa.array([found.details.get(reason) for reason in found.reasons], text)
    usual = usual.take(values["reason"].indices)
    values["detail"] = (
        pc.coalesce(values["detail"].cast(text), usual) if "detail" in values else usual
    )
    arrays = [values.get(name, pa.nulls(len(table))) for name in schema.names]
    return pa.table(arrays, names=schema.names).cast(schema)


def _exclusion_rows(exclusions: Exclusions, schema: pa.Schema) -> pa.Table:
    no_file = {"label": -1, "size": -1, "version": 0}
    values = {"reason": EXCLUDED, "detail": keys.NOT_IN_SOURCE, **no_file}
    ordered = sorted((key, split) for split, key in exclusions)
    return pa.Table.from_pylist([{"key": k, "split": s, **values} for k, s in ordered], schema)
