"""Which of a part's images a commit will hold, with which splits and labels.

A `Selection` starts as all images of one part and is narrowed in steps. The caller does any
reading between them:

    selection = Selection(inventory, source, options, base, listed_classes, exclusions)
    if selection.has_new_class_names():
        selection.drop_false_labels(earlier_exclusions)
    if options.stratify:
        selection.stratify(earlier_key_rows)
    if base:
        comparison = selection.comparison(base)
        ...  # see comparison.py
        selection.take(comparison)
    tally, chosen = selection.tally(), selection.chosen()

`finish` then numbers and checks the classes, from the sum of all parts' tallies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format import annotation_columns
from shardkit.format.keys import EXCLUDED
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.planning import class_checks, label_sets, labels, recorded_options, stratify
from shardkit.planning.balance import shuffled
from shardkit.planning.candidates import COUNT, ORDER, Candidates, Mask, candidates_of, named_rows
from shardkit.planning.chosen import Chosen
from shardkit.planning.comparison import Comparison, check_append
from shardkit.planning.tally import Keys, Sample, Tally, census_of
from shardkit.sources import columns, extensions
from shardkit.sources.base import BACKGROUND, TRAINING, Exclusions, Inventory, Source
from shardkit.text import counted, some

Numbered = tuple[list[str], NDArray[np.int32]]  # the classes, and the label of each name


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
        self.unused_exclusions: Exclusions = set()
        if options.exclude:
            rows, self.unused_exclusions = named_rows(found, exclusions)
            found.leave_out(rows, EXCLUDED, "named by --exclude")
        self._handed_on = set() if base else inventory.exclusions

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

        self._known = 0
        self._retry = np.zeros(len(found), bool)  # an earlier commit skipped it
        self._differences: dict[str, Keys] = {}
        self._stored_labels: class_checks.BySplit = {}
        self._with_witnesses: Numbered | None = None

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

    def drop_witnesses(self, in_part: Callable[[Any], Mask]) -> Numbered:
        """Keep only this part's own images. Return the classes as all of the source has them."""
        found, unused = self.found, list(self.unused_exclusions)
        self._with_witnesses = self._numbered()
        own = columns.flags(found.table[COUNT].is_null())
        found.table = found.table.drop_columns(COUNT)
        found.keep(own)
        self._retry = self._retry[own]
        ours = in_part(pa.array([key for _, key in unused], pa.large_string()))
        self.unused_exclusions = set(compress(unused, ours))
        return self._with_witnesses

    def comparison(self, base: Manifest) -> Comparison:
        label = label_sets.labelled(self.found, (self._with_witnesses or self._numbered())[1])
        codecs = recorded_options.codecs()
        return Comparison(self.found, label, base, self._source, self._options, codecs)

    def take(self, comparison: Comparison) -> None:
        """Note the differences. An append keeps only what it should try, or record as left out."""
        self._differences = comparison.differences()
        if self._options.append:
            wanted, retry = comparison.choose_for_append()
            self._known = len(wanted) - int(wanted.sum())
            self.found.keep(wanted)
            self._retry, self._stored_labels = retry[wanted], comparison.stored_labels

    def tally(self) -> Tally:
        found, each = self.found, label_sets.one_label_each(self.found)
        fate = np.where(each.left_out_as(EXCLUDED), 0, np.where(each.reason < 0, -1, 1))
        values = {"split": each.split, "label": each.label, "reason": fate.astype(np.int32)}
        rows = pa.table({"key": each.table["key"], **values, COUNT: np.ones(len(each), np.int8)})
        skipped: dict[str, Counter[str]] = {}
        for reason in found.reasons:
            for split, count in self._by_split(found.left_out_as(reason) & ~self._retry).items():
                skipped.setdefault(split, Counter())[reason] = count
        counted_in = ~self._retry & ~found.left_out_as(EXCLUDED)
        faulty = counted_in & (found.reason >= 0)
        examples = zip(found.keys(faulty), found.reason[faulty], strict=False)
        return Tally(
            census=census_of(rows),
            rows=len(found),
            to_pack=self._by_split(found.reason < 0),
            images=self._by_split(counted_in),
            skipped=skipped,
            examples=[(key, found.reasons[reason]) for key, reason in examples],
            known=self._known,
            samples=self._samples(),
            rare_extensions=extensions.rare_among(found.table["key"]),
            unused_exclusions=Keys.of([key for _, key in self.unused_exclusions]),
            differences=self._differences,
            stored_labels=self._stored_labels,
        )

    def chosen(self) -> Chosen:
        shuffle = shuffled(self.found.table[ORDER].to_numpy())
        return Chosen(self.found, self._retry, self.unused_exclusions | self._handed_on, shuffle)

    # For the whole run, from the sum of the tallies

    def finish(self, tally: Tally) -> tuple[list[str], NDArray[np.int32], dict[str, Any]]:
        """Number and check the classes. Also return, for the summary, how the source was read."""
        found, options, each = self.found, self._options, self._census(tally)
        found.warnings += not_in_source(tally.unused_exclusions)
        if self._base:
            found.warnings += check_append(tally.differences, options)
        classes, numbers = self._numbered(each)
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
        class_checks.check_splits(each, classes, numbers[each.label], tally.stored_labels)
        others = annotation_columns.unfollowed(found.meta, multi_label=bool(options.multi_label))
        if others and options.resize:
            found.warnings.append(stale_meta_warning(others, "resized"))
        return classes, numbers, self._reading(tally, each, classes, numbers)

    def lacking_classes(self, tally: Tally) -> list[str]:
        """Return the classes that packing this source would give and the dataset does not have."""
        assert self._base
        found, stored = self._census(tally), self._base.classes
        if self._listed is not None:
            return self._listed[len(stored) :]
        if self._base.version > 1 or self._options.multi_label:  # an append may write 7 for 007
            return []
        used = np.unique(found.label[(found.label >= 0) & (found.reason < 0)])
        return sorted({found.labels[number] for number in used}.difference(stored))

    def _census(self, tally: Tally) -> Candidates:
        """Return the tally's census as candidates, which is how the checks read it."""
        split, label, reason = (tally.census[n].to_numpy() for n in ("split", "label", "reason"))
        codes = {"split": split, "label": label, "reason": reason}
        return replace(self.found, table=tally.census, reasons=[EXCLUDED, "a fault"], **codes)

    def _new_class_names(self) -> set[str]:
        classes = self._existing if self._listed is None else self._listed
        return set(self.found.labels).difference(classes)

    def _numbered(self, among: Candidates | None = None) -> Numbered:
        """Return the dataset's classes after this commit, and the label of each found name.

        One more item follows those, so that the position -1, for no name, gives the label -1.
        """
        found, first = self.found if among is None else among, self._options.first_label or 0
        used = np.flatnonzero(np.bincount(label_sets.pairs(found)[1] + 1, minlength=1)[1:])
        names = [found.labels[number] for number in used]
        classes, numbers = labels.number_classes(names, self._existing, self._listed, first)
        lookup = np.full(len(found.labels) + 1, -1, np.int32)
        lookup[used] = numbers
        return classes, lookup

    def _reading(
        self, tally: Tally, each: Candidates, classes: list[str], numbers: Any
    ) -> dict[str, Any]:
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
        counts, label, images = {}, numbers[each.label], each.counts()
        for number, split in enumerate(found.splits):
            rows = (each.reason < 0) & (each.split == number) & (label >= 0)
            if tally.to_pack[split]:
                sums = np.bincount(label[rows], images[rows])
                counts[split] = {classes[n]: int(sums[n]) for n in np.flatnonzero(sums)}
        samples = [
            {"key": key, "split": split, "labels": [classes[n] for n in numbers[names] if n >= 0]}
            for key, split, names in tally.samples
        ]
        updated = {"updated": self._updated} if self._updated else {}
        return {"roles": roles, "samples": samples, "counts": counts, **updated}

    def _samples(self) -> list[Sample]:
        found, samples = self.found, list[Sample]()
        for number, split in enumerate(found.splits):
            live = np.flatnonzero((found.reason < 0) & (found.split == number))
            if len(live) and len(samples) < 9:
                samples += [
                    Sample(found.table["key"][row].as_py(), split, label_sets.of_row(found, row))
                    for row in np.unique(live[[0, len(live) // 2, -1]])
                ]
        return samples

    def _by_split(self, rows: Mask) -> Counter[str]:
        counts = np.bincount(self.found.split[rows], minlength=len(self.found.splits)).tolist()
        return +Counter(dict(zip(self.found.splits, counts, strict=True)))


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


def not_in_source(exclusions: Keys) -> list[str]:
    """Warn of exclusions that name no image, which are often misspelled."""
    if not exclusions:
        return []
    return [
        f"--exclude has {counted(exclusions.count, 'key')} that the source lacks, such as "
        f"{exclusions}. Keys are relative to the image root."
    ]
