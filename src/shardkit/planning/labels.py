"""Class names to label numbers. The list of classes only grows."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardkit.errors import UsageError
from shardkit.sources.base import BACKGROUND
from shardkit.sources.base import without_point_zero as without_point_zero  # MOVED
from shardkit.sources.option_files import listed_classes as listed_classes  # MOVED
from shardkit.text import some

MAX_CLASSES = 1_000_000

INTEGER = re.compile(r"0*[0-9]{1,5}")
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9]+$)")


def number_classes(
    names: Sequence[str], known: Sequence[str], listed: Sequence[str] | None, first_label: int = 0
) -> tuple[list[str], list[int]]:
    """Return the class list after `names` have joined `known`, and the label of each name."""
    if listed is not None:
        classes = _fixed(names, known, listed)
    elif _are_numbers(names, known, first_label):
        return _numbered(names, known, first_label)
    else:
        # Whether a list gives `1.0` or `1` depends on its other labels, so either finds the class.
        spelled = {without_point_zero(name): name for name in known} | {n: n for n in known}
        names = [spelled.get(n) or spelled.get(without_point_zero(n), n) for n in names]
        if known[first_label:]:
            _refuse_other_zeros(names, known)
            _refuse_numbers(names, known)
        classes = list(known) or [BACKGROUND] * (first_label if names else 0)
        classes += sorted(set(names) - set(classes))
    if len(classes) > MAX_CLASSES:
        raise UsageError(
            f"There would be {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check "
            "--labels and --label-pattern."
        )
    position = {name: label for label, name in enumerate(classes)}
    return classes, [position[name] for name in names]


def _refuse_other_zeros(names: Sequence[str], known: Sequence[str]) -> None:
    """Spreadsheets drop leading zeros, but folders named 7 and 007 may be two classes."""
    stored = {_LEADING_ZEROS.sub("", without_point_zero(name)): name for name in known}
    for name in sorted(set(names).difference(known)):
        if twin := stored.get(_LEADING_ZEROS.sub("", without_point_zero(name))):
            raise UsageError(
                f"The source's label {name!r} and the dataset's class {twin!r} differ only in "
                "leading zeros. Spell the labels as the dataset does, or, if they are new "
                "classes, list all classes in --classes."
            )


def _refuse_numbers(names: Sequence[str], known: Sequence[str]) -> None:
    """Refuse a source that seems to give the numbers of named classes."""
    numbered = sum(INTEGER.fullmatch(name) is not None for name in known)
    new = set(names).difference(known)
    places = [n for n in new if n == "-1" or (INTEGER.fullmatch(n) and int(n) <= len(known))]
    if (_all_numbers(names) and not numbered) or (
        places and 2 * len(places) >= len(names) and 2 * numbered < len(known)
    ):
        raise UsageError(
            f"The source's labels are numbers ({some(names)}), and the dataset's are names "
            f"({some(known)}). Label the source by name, or, if the numbers are new classes, "
            "list all classes in --classes."
        )


def _fixed(names: Sequence[str], known: Sequence[str], listed: Sequence[str]) -> list[str]:
    if list(listed[: len(known)]) != list(known):
        raise UsageError(
            f"--classes must begin with the dataset's classes in their order ({some(known)}), "
            "because stored labels never change."
        )
    if unknown := sorted(set(names) - set(listed)):
        raise UsageError(
            f"The source has classes that --classes lacks: {some(unknown, 5)} ({len(unknown):,} in "
            f"all). It lists {some(listed)}. Add them, a line each, or correct the labels."
        )
    return list(listed)


def _are_numbers(names: Sequence[str], known: Sequence[str], first_label: int) -> bool:
    if known[first_label:]:
        return all(_is_at(name, n) for n, name in enumerate(known[first_label:], first_label))
    return _all_numbers(names)


def _all_numbers(names: Sequence[str]) -> bool:
    return bool(names) and all(INTEGER.fullmatch(name) for name in names)


def _is_at(name: str, label: int) -> bool:
    return INTEGER.fullmatch(name) is not None and int(name) == label


def _numbered(
    names: Sequence[str], known: Sequence[str], first_label: int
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
    classes = list(known) or [BACKGROUND] * first_label
    width = max((len(name) for name in names if name.startswith("0")), default=1)
    for label in range(len(classes), max(spelled, default=-1) + 1):
        classes.append(spelled.get(label, str(label).zfill(width)))
    return classes, [int(name) for name in names]
