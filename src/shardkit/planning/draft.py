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
        found.warnings.append(
            f"--exclude has {counted(len(awaited), 'key')} that the source lacks, such as "
            f"{some(sorted(key for _, key in awaited))}. Keys are relative to the image root."
        )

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
        retry = _drop_known(run, base, found, numbered()[1])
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


def _drop_known(run: Run, base: Manifest, found: Candidates, label: NDArray[np.int32]) -> Mask:
    """Keep only the images that this run should try. Return which of them were skipped before."""
    standing = known.compare(run, base, found, label)
    state, changed, options = standing.state, standing.changed, run.options
    packed = state == known.PACKED
    if (late := packed & found.left_out_as(EXCLUDED)).any():
        found.warnings.append(
            f"--exclude cannot remove records that are stored already: {some(found.keys(late))}. "
            "To drop them, pack this dataset into a new one with --exclude."
        )
    if not options.append:
        _refuse_differences(run, found, standing)
    elif (clash := packed & changed & ~late).any():
        what = (
            f"{counted(int(clash.sum()), 'key')} in the dataset now stand for another file, label "
            f"or split: {some(found.keys(clash))}.{standing.caveat}"
        )
        if not options.keep_stored:
            raise ShardkitError(
                f"Nothing was appended. {what} If these are different images, give an --image-root "
                "further up, so that their keys differ. To keep the stored records and add only "
                "new keys, use --keep-stored."
            )
        found.warnings.append(f"{what} The stored records were kept.")
    retry = (state == known.SKIPPED) & (found.reason < 0) & bool(options.append)
    newly_excluded = (state == known.SKIPPED) & found.left_out_as(EXCLUDED)
    wanted = (retry | newly_excluded | (state == known.NEW)) & bool(options.append)
    found.keep(wanted)
    return np.asarray(retry[wanted])


def _refuse_differences(run: Run, found: Candidates, standing: known.Known) -> None:
    new = (standing.state == known.NEW) & ~found.left_out_as(EXCLUDED)
    kinds = {
        "new": (int(new.sum()), found.keys(new)),
        "changed": (int(standing.changed.sum()), found.keys(standing.changed)),
        "gone": (len(standing.gone), standing.gone["key"][:4].to_pylist()),
    }
    if parts := [f"{n:,} {kind} ({some(keys)})" for kind, (n, keys) in kinds.items() if n]:
        raise ShardkitError(
            f"{run.job.dest} holds a finished dataset, and the source differs from it: "
            f"{'; '.join(parts)}.{standing.caveat} Nothing was changed. Add new images with "
            "--append, or pack into a new folder."
        )
