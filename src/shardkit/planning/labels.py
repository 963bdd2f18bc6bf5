"""Class names to label numbers.

Names are numbered in sorted order, integers are their own labels, and --classes overrules both. An
append only adds classes at the end, because stored labels never change.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from shardkit.errors import UsageError
from shardkit.planning.candidates import Candidates, Mask
from shardkit.sources.base import BACKGROUND, without_point_zero
from shardkit.text import some

MAX_CLASSES = 1_000_000

INTEGER = re.compile(r"0*[0-9]{1,5}")
# Full-width letters become plain ones, and characters without width go.
_AS_SEEN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(
    [0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF]
)
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9]+$)")


def number_classes(
    names: Sequence[str],
    existing: Sequence[str],
    listed: Sequence[str] | None,
    first_label: int = 0,
) -> tuple[list[str], list[int]]:
    """Return the class list after `names` have joined `existing`, and the label of each name."""
    if listed is not None:
        classes = _fixed(names, existing, listed)
    elif _are_numbers(names, existing, first_label):
        return _numbered(names, existing, first_label)
    else:
        # Whether a list gives `1.0` or `1` depends on its other labels, so either finds the class.
        spelled = {without_point_zero(name): name for name in existing} | {n: n for n in existing}
        names = [spelled.get(n) or spelled.get(without_point_zero(n), n) for n in names]
        if existing[first_label:]:
            _refuse_other_zeros(names, existing)
            _refuse_numbers(names, existing)
        classes = list(existing) or [BACKGROUND] * (first_label if names else 0)
        classes += sorted(set(names) - set(classes))
    if len(classes) > MAX_CLASSES:
        raise UsageError(
            f"There would be {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check "
            "--labels and --label-pattern."
        )
    position = {name: label for label, name in enumerate(classes)}
    return classes, [position[name] for name in names]


def _refuse_other_zeros(names: Sequence[str], existing: Sequence[str]) -> None:
    """Spreadsheets drop leading zeros, but folders named 7 and 007 may be two classes."""
    stored = {_LEADING_ZEROS.sub("", without_point_zero(name)): name for name in existing}
    for name in sorted(set(names).difference(existing)):
        if twin := stored.get(_LEADING_ZEROS.sub("", without_point_zero(name))):
            raise UsageError(
                f"The source's label {name!r} and the dataset's class {twin!r} differ only in "
                "leading zeros. Spell the labels as the dataset does, or, if they are new "
                "classes, list all classes in --classes."
            )


def _refuse_numbers(names: Sequence[str], existing: Sequence[str]) -> None:
    """Refuse a source that seems to give the numbers of named classes."""
    numbered = sum(INTEGER.fullmatch(name) is not None for name in existing)
    new = set(names).difference(existing)
    places = [n for n in new if n == "-1" or (INTEGER.fullmatch(n) and int(n) <= len(existing))]
    if (_all_numbers(names) and not numbered) or (
        places and 2 * len(places) >= len(names) and 2 * numbered < len(existing)
    ):
        raise UsageError(
            f"The source's labels are numbers ({some(names)}), and the dataset's are names "
            f"({some(existing)}). Label the source by name, or, if the numbers are new classes, "
            "list all classes in --classes."
        )


def _fixed(names: Sequence[str], existing: Sequence[str], listed: Sequence[str]) -> list[str]:
    if list(listed[: len(existing)]) != list(existing):
        raise UsageError(
            f"--classes must begin with the dataset's classes in their order ({some(existing)}), "
            "because stored labels never change."
        )
    if unknown := sorted(set(names) - set(listed)):
        raise UsageError(
            f"The source has classes that --classes lacks: {some(unknown, 5)} ({len(unknown):,} in "
            f"all). It lists {some(listed)}. Add them, a line each, or correct the labels."
        )
    return list(listed)


def _are_numbers(names: Sequence[str], existing: Sequence[str], first_label: int) -> bool:
    """Tell whether labels are their own numbers: in the dataset if it has any, else in `names`."""
    if existing[first_label:]:
        return all(_is_at(name, n) for n, name in enumerate(existing[first_label:], first_label))
    return _all_numbers(names)


def _all_numbers(names: Sequence[str]) -> bool:
    return bool(names) and all(INTEGER.fullmatch(name) for name in names)


def _is_at(name: str, label: int) -> bool:
    return INTEGER.fullmatch(name) is not None and int(name) == label


def _numbered(
    names: Sequence[str], existing: Sequence[str], first_label: int
) -> tuple[list[str], list[int]]:
    """Each name is its own label. The numbers between them stand in as classes."""
    if words := [name for name in names if not INTEGER.fullmatch(name)]:
        raise UsageError(
            f"The dataset's labels are numbers, and the source has names: {some(words)}. To give "
            "them the next numbers, list all classes in --classes."
        )
    spelled: dict[int, str] = {}
    for name in names:
        if spelled.setdefault(int(name), name) != name:
            raise UsageError(f"{spelled[int(name)]} and {name} are the same label. Rename one.")
    if first_label and 0 in spelled:
        raise UsageError("Integer labels are never renumbered, so --first-label 1 forbids label 0.")
    classes = list(existing) or [BACKGROUND] * first_label
    width = max((len(name) for name in names if name.startswith("0")), default=1)
    for label in range(len(classes), max(spelled, default=-1) + 1):
        classes.append(spelled.get(label, str(label).zfill(width)))
    return classes, [int(name) for name in names]


def join_twins(found: Candidates, fixed: Sequence[str]) -> None:
    """Give one name to labels that differ only as `hot dog` does with a no-break space in it.

    A name among the `fixed` classes stays as it is.
    """
    stays, chosen, twins = set(fixed), dict[str, str](), {}
    for name in [*fixed, *sorted(found.labels, key=lambda name: name != _as_seen(name))]:
        # In a dataset of characters, a full-width letter is a class of its own.
        if len(name) > 1 or name.isdigit() or name.isascii():
            first = chosen.setdefault(_as_seen(name), name)
            if first != name and name not in stays and not (name + first).isascii():
                twins[name] = first
    found.labels = [twins.get(name, name) for name in found.labels]
    if twins:
        found.warnings.append(
            f"Read {some(f'{twin!a} as {name!r}' for twin, name in twins.items())}: they differ "
            "only in unusual spaces or full-width letters. If they are two classes, list all "
            "classes with --classes."
        )


def _as_seen(name: str) -> str:
    return name if name.isascii() else " ".join(name.translate(_AS_SEEN).split())


def unlabel_minus_ones(found: Candidates, excluded: Mask, *, from_folders: bool) -> None:
    """Read -1 as no label if it fills every split that has it, as it does in many test sets."""
    marked = found.label == found.labels.index("-1")
    others = ~marked & (found.label >= 0) & ~excluded
    splits = np.unique(found.split[marked & ~excluded])
    if np.isin(found.split[others], splits).any():
        return
    found.label[marked] = -1
    # Beside a single class, as in a set of anomalies, -1 may well be the second.
    if len(splits) and (from_folders or len(np.unique(found.label[others])) == 1):
        found.warnings.append(
            f"Took -1 to mean no label in {some(found.splits[n] for n in splits)}. If it is a "
            "class, list all classes with --classes."
        )


def unlabel_excluded(
    found: Candidates, excluded: Mask, existing: list[str], listed: list[str] | None
) -> None:
    """Take the label from excluded images where it would make trouble as a class.

    That is a label that --classes lacks, or a name such as `misc` beside integer labels.
    """
    if not excluded.any():
        return
    numbers = set(filter(INTEGER.fullmatch, [*found.labels, *existing]))
    allowed = numbers.union(existing) if listed is None else set(listed)
    outside = np.isin(
        found.label, [n for n, name in enumerate(found.labels) if name not in allowed]
    )
    if listed is not None or (numbers and excluded[outside].all()):
        found.label[outside & excluded] = -1
