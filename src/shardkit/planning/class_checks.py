"""Signs that a commit's classes are not what the user meant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format.keys import EXCLUDED
from shardkit.format.manifest import KeyTable, Manifest
from shardkit.planning.candidates import Candidates
from shardkit.planning.labels import INTEGER
from shardkit.reading.key_tables import key_batches
from shardkit.sources.base import TRAINING, USUAL_SPLITS
from shardkit.storage import Store
from shardkit.text import counted, some

_MAX_STRAYS = 2  # with more, the numbers are likely names too, as those of playing cards are
_FEW_CLASSES = 20
_MOST = 0.75

BySplit = dict[str, set[int]]


def check_numbering(found: Candidates, classes: Sequence[str], label: NDArray[np.int32]) -> None:
    """Refuse to renumber integer labels for the sake of a stray. For classes that we numbered."""
    label = np.where(found.left_out_as(EXCLUDED), -1, label)
    images = np.bincount(label + 1, minlength=1)[1:]
    used = np.flatnonzero(images).tolist()
    numbers = [n for n in used if INTEGER.fullmatch(classes[n])]
    others = [n for n in used if not INTEGER.fullmatch(classes[n])]

    def example(number: int) -> str:
        return f"{classes[number]!r} (of {found.keys(label == number, 1)[0]})"

    if not others:
        if used and len(classes) > max(_FEW_CLASSES, 2 * len(used)):
            found.warnings.append(
                f"Only {len(used):,} of {len(classes):,} classes have images, because integer "
                f"labels keep their numbers. The highest is {example(used[-1])}."
            )
        return
    large = all(re.fullmatch("[0-9]+", classes[n]) for n in others)
    negative = all(re.fullmatch("-[0-9]+", classes[n]) for n in others)
    # Two classes, 0 and 1, are soon outnumbered by strays. Their images are not.
    few = len(numbers) > 1 and all(int(classes[n]) < _FEW_CLASSES for n in numbers)
    usual = len(others) < len(numbers) or (few and images[numbers].sum() >= images[others].sum())
    if not numbers or not (large or negative or usual):
        return
    stray = f"The label {example(others[0])} is not an integer from 0 to 99,999 like the others"
    moved = next((n for n in numbers if int(classes[n]) != n), None)
    if moved is None:
        if len(others) <= _MAX_STRAYS and usual:
            found.warnings.append(f"{stray}. It is packed as the class {others[0]}.")
        return
    effect = f"all count as names, and {classes[moved]!r} gets the label {moved}"
    if large or len(others) > _MAX_STRAYS:
        found.warnings.append(f"{stray}, so {effect}. --classes chooses the order.")
        return
    raise UsageError(
        f"{stray}. Beside it, {effect}. Correct it, or leave its images out or without a label. "
        "If it is a class, list all classes in the order of their labels with --classes."
    )


def check_added_numbers(found: Candidates, known: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse a new integer whose own label a stray has taken, where the others have theirs."""
    value = {n: int(name) for n, name in enumerate(classes) if INTEGER.fullmatch(name)}
    moved = min((n for n in value if value[n] != n), default=-1)
    others = [name for name in known if not INTEGER.fullmatch(name)]
    if moved < len(known) or len(known) - len(others) < 2:
        return
    effect = (
        f"The dataset has names beside its integer labels ({some(others)}), so the new class "
        f"{classes[moved]!r} gets the label {moved}."
    )
    if len(others) <= _MAX_STRAYS:
        raise UsageError(
            f"{effect} Pack into a new dataset without them, or accept this by listing all "
            "classes with --classes."
        )
    found.warnings.append(effect)


def check_split_words(found: Candidates, known: Sequence[str], classes: Sequence[str]) -> None:
    """Notice a list whose new classes look like `cat train` and `cat holdout`."""
    new = {name: name.rsplit(None, 1) for name in classes[len(known) :]}
    pairs = {name: words for name, words in new.items() if len(words) == 2}
    stems = {stem for stem, last in pairs.values() if last.lower() in USUAL_SPLITS}
    suspects = [name for name, (stem, _) in pairs.items() if stem in stems]
    if len(suspects) <= _MOST * len(new):
        return
    message = (
        f"The last word of labels such as {suspects[0]!r} looks like a split. If it is one, save "
        "the list as a CSV with the header path,label,split. If it belongs to the label, list "
        "all classes with --classes."
    )
    if not stems.isdisjoint(known):
        raise UsageError(message)
    found.warnings.append(message)


def check_splits(
    store: Store,
    base: Manifest | None,
    found: Candidates,
    classes: Sequence[str],
    label: NDArray[np.int32],
) -> None:
    live = found.reason < 0
    present = {
        split: set(np.unique(label[live & (found.split == number)]).tolist())
        for number, split in enumerate(found.splits)
    }
    stored = _labels_in(store, base.key_tables)[0] if base and live.any() else {}
    for split, now in present.items():
        unlabelled = -1 in now
        if now and split in stored and unlabelled != (-1 in stored[split]):
            raise UsageError(
                f"The split {split} has {'labels' if unlabelled else 'no labels'} and the new "
                f"images have {'none' if unlabelled else 'some'}. Say how to label them (--labels, "
                "--label-pattern, --image-root), or add them as another split with --split-name."
            )
    trained = _trained(present) | _trained(stored)
    if trained and (unseen := sorted(set[int]().union(*present.values()) - trained - {-1})):
        names = some(classes[number] for number in unseen)
        lacking = counted(len(unseen), "class", "classes")
        found.warnings.append(f"The training split lacks {lacking} of another split: {names}.")
    twins = Counter(name.casefold().strip() for name in classes)
    if alike := [name for name in classes if twins[name.casefold().strip()] > 1]:
        found.warnings.append(f"Some classes differ only in case or spaces: {some(alike, 6)}.")


def emptied_classes(
    store: Store, tables: Mapping[str, KeyTable], classes: Sequence[str]
) -> list[str]:
    """Warn of classes that skipping has taken out of training, or out of the whole dataset."""
    packed, skipped = _labels_in(store, tables)
    nowhere = set[int]().union(*skipped.values()).difference({-1}, *packed.values())
    if not (lost := sorted(nowhere | (_trained(skipped) - _trained(packed)))):
        return []
    return [
        f"Skipping left {counted(len(lost), 'class', 'classes')} without a training image: "
        f"{some(classes[number] for number in lost)}."
    ]


def _trained(labels: BySplit) -> set[int]:
    return set[int]().union(*(labels.get(split, ()) for split in TRAINING)) - {-1}


def _labels_in(store: Store, tables: Mapping[str, KeyTable]) -> tuple[BySplit, BySplit]:
    """Return the labels of packed images, and of those that were skipped for a fault."""
    packed: BySplit = {}
    skipped: BySplit = {}
    for name, table in tables.items():
        for rows in key_batches(store, name, table, names := ["split", "label", "reason"]):
            for row in rows.group_by(names, use_threads=False).aggregate([]).to_pylist():
                if row["reason"] != EXCLUDED:
                    labels = skipped if row["reason"] else packed
                    labels.setdefault(row["split"], set()).add(row["label"])
    return packed, skipped
