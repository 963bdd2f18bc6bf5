"""Deciding what a commit will hold. Reads earlier commits, and writes nothing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.commit.job import Run
from shardkit.errors import ShardkitError, UsageError
from shardkit.format.keys import EXCLUDED
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.planning import class_checks, known, labels, strays
from shardkit.planning.candidates import Candidates, Mask, candidates_of, exclude, named_rows
from shardkit.reading.key_tables import stored_exclusions
from shardkit.sources import columns
from shardkit.sources.base import BACKGROUND, IMAGE_EXTENSIONS, TRAINING, Inventory
from shardkit.sources.detect import advice_on
from shardkit.sources.option_files import listed_classes, read_exclusions
from shardkit.text import commonest, counted, some


@dataclass
class Draft:
    """The images that this run deals with. Each array has an item for each of `found`."""

    found: Candidates
    classes: list[str]
    label: NDArray[np.int32]
    retry: Mask  # an earlier commit skipped it
    meta: dict[str, str]
    ignored: dict[str, int]
    known: int = 0
    fingerprint: str | None = None
    awaited: set[tuple[str, str]] = field(default_factory=set)  # exclusions that name nothing yet

    def images(self) -> dict[str, int]:
        """Count, by split, the images that the limit on skips is a share of."""
        return self._by_split(~self.retry & ~self.found.left_out_as(EXCLUDED))

    def skipped(self) -> dict[str, dict[str, int]]:
        counts: dict[str, dict[str, int]] = {}
        for reason in sorted(self.found.reasons):
            for split, count in self._by_split(
                self.found.left_out_as(reason) & ~self.retry
            ).items():
                counts.setdefault(split, {})[reason] = count
        return counts

    def examples(self) -> list[str]:
        found = self.found
        rows = (found.reason >= 0) & ~self.retry & ~found.left_out_as(EXCLUDED)
        pairs = zip(found.keys(rows, 3), found.reason[rows], strict=False)
        return [f"{key}: {found.reasons[reason]}" for key, reason in pairs]

    def _by_split(self, rows: Mask) -> dict[str, int]:
        counts = np.bincount(self.found.split[rows], minlength=len(self.found.splits)).tolist()
        return {split: n for split, n in zip(self.found.splits, counts, strict=True) if n}


def draft_of(run: Run, base: Manifest | None, listings: Iterable[pa.Table]) -> Draft:
    options = run.options
    inventory = run.source.inventory(listings, base.meta if base else {})
    if not len(inventory.table):
        raise ShardkitError(_no_images(run, inventory))
    found = candidates_of(inventory, _with_rule(run, inventory) if base else options)
    fingerprint = found.fingerprint() if run.source.kind == "rows" else None
    awaited = (
        exclude(found, read_exclusions(options.exclude, options)) if options.exclude else set()
    )
    if awaited:
        found.warnings.append(_lacked(awaited))

    listed = listed_classes(options)
    before = base.classes if base else []
    if inventory.classes and listed is None and not before:
        before = [BACKGROUND] * _lacks_background(inventory.classes, options.first_label)
        listed = before + inventory.classes

    # Only a name that is no class yet can be a stray, so most appends read no exclusions here.
    if unknown := set(found.labels).difference(before if listed is None else listed):
        excluded = _excluded(run, base, found)
        if "-1" in unknown:
            from_folders = run.source.kind in ("folder", "glob")
            strays.blank_minus_ones(found, excluded, from_folders=from_folders)
        strays.blank_excluded(found, excluded, before, listed)

    def numbered() -> tuple[list[str], NDArray[np.int32]]:
        used = np.flatnonzero(np.bincount(found.label + 1, minlength=1)[1:])
        names = [found.labels[number] for number in used]
        classes, numbers = labels.number_classes(names, before, listed, options.first_label or 0)
        lookup = np.full(len(found.labels) + 1, -1, np.int32)
        lookup[used] = numbers
        return classes, lookup[found.label]

    total, retry = len(found), np.zeros(len(found), bool)
    if base:
        classes, label = numbered()
        comparison = known.compare(run, base, found, label)
        if options.append:
            wanted, retry = comparison.choose_for_append()
        else:
            comparison.require_same(run.job.dest, _lacking_classes(run, base, found, listed))
            wanted = retry
            unrecorded = awaited - stored_exclusions(run.job.store, base.commits) if awaited else ()
            found.warnings = [_lacked(unrecorded)] if unrecorded else []
            if unrecorded or comparison.has_new_exclusions():
                found.warnings.append(
                    "With nothing to commit, --exclude was not recorded. Give it to the next "
                    "append too."
                )
            found.keep(wanted)
            none = np.zeros(0, np.int32)
            return Draft(found, base.classes, none, none > 0, {}, inventory.ignored, total)
        found.keep(wanted)
        retry = retry[wanted]
        if not len(found) and listed is not None and listed != base.classes:
            found.warnings.append(
                "With nothing to commit, --classes was not recorded. Give it to the next "
                "append too."
            )
    classes, label = numbered()
    draft = Draft(found, classes, label, retry, inventory.meta, inventory.ignored)
    draft.known, draft.fingerprint = total - len(found), fingerprint
    draft.awaited = awaited if base else awaited | inventory.exclusions
    if listed is None and not before:
        class_checks.check_numbering(found, classes, label)
    elif listed is None:
        class_checks.check_added_numbers(found, before, classes)
    if listed is None and run.source.kind == "list":
        class_checks.check_split_words(found, before, classes)
    class_checks.check_splits(run.job.store, base, found, classes, label)
    if draft.meta and options.resize:
        found.warnings.append(out_of_step(draft.meta, "resized"))
    return draft


def _lacked(entries: set[tuple[str, str]]) -> str:
    return (
        f"--exclude has {counted(len(entries), 'key')} that the source lacks, such as "
        f"{some(sorted(key for _, key in entries))}. Keys are relative to the image root."
    )


def _lacking_classes(
    run: Run, base: Manifest, found: Candidates, listed: list[str] | None
) -> list[str]:
    """Return the classes that this command would give and the dataset does not have."""
    if listed is not None:
        return listed[len(base.classes) :]
    if base.version > 1:  # an append may spell a label its own way, as 7 for the class 007
        return []
    used = np.unique(found.label[(found.label >= 0) & (found.reason < 0)])
    return sorted({found.labels[number] for number in used}.difference(base.classes))


def _excluded(run: Run, base: Manifest | None, found: Candidates) -> Mask:
    """Return the images that this run's --exclude names, or an earlier one."""
    now = found.left_out_as(EXCLUDED)
    earlier = stored_exclusions(run.job.store, base.commits) if base else set()
    return now | named_rows(found, earlier)[0] if earlier else now


def out_of_step(meta: Iterable[str], how: str) -> str:
    return (
        f"Images are {how}, but the meta columns ({some(meta)}) stay as they are: any boxes or "
        "sizes in them describe the original files."
    )


def _with_rule(run: Run, inventory: Inventory) -> PackOptions:
    """Return the options under which the dataset's split rule fits this source."""
    options, table = replace(run.options, append=True), inventory.table
    own = columns.codes(table["split"])[1] if "split" in table.column_names else []
    if options.split and own and not set(own) & set(TRAINING):  # nothing for it to divide
        return replace(options, split=None, group_column=None, group_pattern=None)
    if options.group_column and "group" not in table.column_names:
        raise UsageError(
            f"The dataset keeps images of one {options.group_column} in one split, and this source "
            "has no such column. Give a list that has it, or choose the split with --split-name."
        )
    return options


def _lacks_background(classes: list[str], first_label: int | None) -> bool:
    if not first_label or classes[0] == BACKGROUND:
        return False
    if all(name.isdigit() for name in classes):
        raise UsageError("Integer labels are never renumbered: leave out --first-label.")
    return True


def _no_images(run: Run, inventory: Inventory) -> str:
    message = f"There are no images in {' '.join(run.job.sources) or 'the rows'}"
    if not inventory.ignored:
        hint = " To take all that is in a folder, end the glob with /**."
        return f"{message}.{hint * (run.source.kind == 'glob')}"
    usual = f" Images are known by the extensions {', '.join(IMAGE_EXTENSIONS)}."
    advice = advice_on(list(inventory.ignored)) or usual
    return f"{message}, only other files: {commonest(inventory.ignored)}.{advice}"
