"""Labels that name no class: the -1 of a test set, and those that only excluded images have."""

from __future__ import annotations

import numpy as np

from shardkit.planning.candidates import Candidates, Mask
from shardkit.planning.labels import INTEGER
from shardkit.text import some


def blank_minus_ones(found: Candidates, excluded: Mask, *, from_folders: bool) -> None:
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


def blank_excluded(
    found: Candidates, excluded: Mask, known: list[str], listed: list[str] | None
) -> None:
    """An excluded image needs no class outside --classes, and no name among numbers."""
    if not excluded.any():
        return
    numbers = set(filter(INTEGER.fullmatch, [*found.labels, *known]))
    allowed = numbers.union(known) if listed is None else set(listed)
    strays = np.isin(found.label, [n for n, name in enumerate(found.labels) if name not in allowed])
    if listed is not None or (numbers and excluded[strays].all()):
        found.label[strays & excluded] = -1
