"""Signs that a commit's classes are not what the user meant. Each check warns or refuses.

The commonest is a name among integer labels: with the folders `0` to `10` and `misc`, all count as
names, and `10` sorts before `2`.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format.keys import EXCLUDED, LABEL_SETS
from shardkit.planning.candidates import Candidates
from shardkit.planning.label_sets import NO_CLASS
from shardkit.planning.labels import INTEGER
from shardkit.sources.base import TRAINING, USUAL_SPLITS
from shardkit.text import counted, some

# With more names than this beside them, integers are likely names too: 2 to 10, jack, queen, king.
_MAX_ODD_NAMES = 2
_FEW_CLASSES = 20
_MOST = 0.75
_SPLIT_WORDS = USUAL_SPLITS | {"holdout", "query", "gallery"}

LABEL_COLUMNS = ["split", "label", "reason"]  # what the checks need of a key table

BySplit = dict[str, set[int]]


def check_numbering(
    found: Candidates, classes: Sequence[str], label: NDArray[np.int32], *, from_folders: bool
) -> None:
    """Refuse a first pack in which one or two names would change the labels of the integers."""
    label = np.where(found.left_out_as(EXCLUDED), -1, label)
    images = np.bincount(label + 1, found.counts(), minlength=1)[1:]
    used = np.flatnonzero(images).tolist()
    numbers = [n for n in used if INTEGER.fullmatch(classes[n])]
    others = [n for n in used if not INTEGER.fullmatch(classes[n])]

    def example(number: int) -> str:
        return f"{classes[number]!r} (of {found.keys(label == number, 1)[0]})"

    if not others:
        notes = []
        if used and len(classes) > max(_FEW_CLASSES, 2 * len(used)):
            notes.append(
                f"Only {len(used):,} of {len(classes):,} classes have images, because integer "
                f"labels keep their numbers. The highest is {example(used[-1])}."
            )
        by_name = enumerate(sorted(used, key=classes.__getitem__))
        if from_folders and (differing := [(place, n) for place, n in by_name if place != n]):
            place, number = differing[0]
            notes.append(
                f"The folder {classes[number]} gets the label {number}, but {place} in "
                "torchvision's ImageFolder and in Keras, which sort the names as text. For a model "
                "that was trained with those, pack with --sort-classes."
            )
        found.warnings += [" ".join(notes)] if notes else []
        return
    large = all(re.fullmatch("[0-9]+", classes[n]) for n in others)
    negative = all(re.fullmatch("-[0-9]+", classes[n]) for n in others)
    # Count images, not classes: with labels 0 and 1, two typos would be half of all classes.
    few = len(numbers) > 1 and all(int(classes[n]) < _FEW_CLASSES for n in numbers)
    usual = len(others) < len(numbers) or (few and images[numbers].sum() >= images[others].sum())
    if not numbers or not (large or negative or usual):
        return
    odd = f"The label {example(others[0])} is not an integer from 0 to 99,999 like the others"
    moved = next((n for n in numbers if int(classes[n]) != n), None)
    if moved is None:
        if len(others) <= _MAX_ODD_NAMES and usual:
            found.warnings.append(f"{odd}. It is packed as the class {others[0]}.")
        return
    effect = f"all count as names, and {classes[moved]!r} gets the label {moved}"
    if large or len(others) > _MAX_ODD_NAMES:
        found.warnings.append(f"{odd}, so {effect}. --classes chooses the order.")
        return
    raise UsageError(
        f"{odd}. Beside it, {effect}. Correct it, or leave its images out or without a label. "
        "If it is a class, list all classes in the order of their labels with --classes."
    )


def check_added_numbers(found: Candidates, existing: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse to append the class `3` to the classes `0, 1, 2, misc`, where it would get label 4."""
    value = {n: int(name) for n, name in enumerate(classes) if INTEGER.fullmatch(name)}
    moved = min((n for n in value if value[n] != n), default=-1)
    others = [name for name in existing if not INTEGER.fullmatch(name)]
    if moved < len(existing) or len(existing) - len(others) < 2:
        return
    effect = (
        f"The dataset has names beside its integer labels ({some(others)}), so the new class "
        f"{classes[moved]!r} gets the label {moved}."
    )
    if len(others) <= _MAX_ODD_NAMES:
        raise UsageError(
            f"{effect} Pack into a new dataset without them, or accept this by listing all "
            "classes with --classes."
        )
    found.warnings.append(effect)


def check_split_words(found: Candidates, existing: Sequence[str], classes: Sequence[str]) -> None:
    """Notice a list whose new classes look like `cat train` and `cat holdout`."""
    new = {name: name.rsplit(None, 1) for name in classes[len(existing) :]}
    pairs = {name: words for name, words in new.items() if len(words) == 2}
    stems = {stem for stem, last in pairs.values() if last.lower() in USUAL_SPLITS}
    suspects = [name for name, (stem, _) in pairs.items() if stem in stems]
    if len(suspects) <= _MOST * len(new):
        return
    message = (
        f"The last word of labels such as {suspects[0]!r} looks like a split. If it is one, save "
        "the list as a CSV with the header path,label,split, or give a text list --columns "
        "path,label,split. If it belongs to the label, list all classes with --classes."
    )
    if not stems.isdisjoint(existing):
        raise UsageError(message)
    found.warnings.append(message)


def check_splits(
    found: Candidates, classes: Sequence[str], label: NDArray[np.int32], stored: BySplit
) -> None:
    """Check the labels of each split, together with those that it has `stored` already."""
    live = found.reason < 0
    present = {
        split: set(np.unique(label[live & (found.split == number)]).tolist())
        for number, split in enumerate(found.splits)
    }
    for split, now in present.items():
        unlabelled = -1 in now
        if now and split in stored and unlabelled != (-1 in stored[split]):
            advice = "Say how to label them (--labels, --label-pattern, --image-root)"
            if unlabelled and LABEL_SETS in found.meta:
                advice += ', give a COCO file of negatives "annotations": []'
            raise UsageError(
                f"The split {split} has {'labels' if unlabelled else 'no labels'} and the new "
                f"images have {'none' if unlabelled else 'some'}. {advice}, or add them as another "
                "split with --split-name."
            )
    trained = _trained(present) | _trained(stored)
    if trained and (unseen := sorted(set[int]().union(*present.values()) - trained - {-1})):
        names = some(classes[number] for number in unseen)
        lacking = counted(len(unseen), "class", "classes")
        found.warnings.append(f"The training split lacks {lacking} of another split: {names}.")
    plain = [unicodedata.normalize("NFKC", name).casefold().strip() for name in classes]
    twins = Counter(plain)
    if alike := [name for name, same in zip(classes, plain, strict=True) if twins[same] > 1]:
        found.warnings.append(f"Some classes differ only in case or spaces: {some(alike, 6)}.")


def check_new_names(found: Candidates, existing: Sequence[str], classes: Sequence[str]) -> None:
    """Notice new classes that are splits, or the pieces of a class that --multi-label divided."""
    new = set(classes[len(existing) :])
    if len(words := sorted(name for name in new if name.lower() in _SPLIT_WORDS)) > 1:
        found.warnings.append(
            f"The classes {some(words)} look like splits. If they are, take the labels from "
            "elsewhere, and give their column as --split-column or their folders to --split-map."
        )
    for name in existing if new and LABEL_SETS in found.meta else ():
        parts = set(re.findall(r"[^\s,]+", name))
        if len(parts) > 1 and parts & new and parts.issubset(classes):
            raise UsageError(
                f"The new classes {some(sorted(parts & new))} are pieces of the dataset's class "
                f"{name!r}. To divide cells only at | and ;, give --label-pattern '([^|;]+)'. If "
                "they are classes, list all classes with --classes."
            )


def classes_lost_to_skips(key_rows: Iterable[pa.Table], classes: Sequence[str]) -> list[str]:
    """Warn of classes that skipping has taken out of training, or out of the whole dataset."""
    packed: BySplit = {}
    skipped: BySplit = {}
    for rows in key_rows:
        gather_labels(rows, packed, skipped)
    nowhere = set[int]().union(*skipped.values()).difference({-1, NO_CLASS}, *packed.values())
    if not (lost := sorted(nowhere | (_trained(skipped) - _trained(packed)))):
        return []
    return [
        f"Skipping left {counted(len(lost), 'class', 'classes')} without a training image: "
        f"{some(classes[number] for number in lost)}."
    ]


def gather_labels(key_rows: pa.Table, packed: BySplit, skipped: BySplit) -> None:
    """Add the labels of a key table's packed images, and of those skipped for a fault."""
    for row in key_rows.group_by(LABEL_COLUMNS, use_threads=False).aggregate([]).to_pylist():
        if row["reason"] != EXCLUDED:
            labels = skipped if row["reason"] else packed
            labels.setdefault(row["split"], set()).add(row["label"])


def _trained(labels: BySplit) -> set[int]:
    return set[int]().union(*(labels.get(split, ()) for split in TRAINING)) - {-1, NO_CLASS}
