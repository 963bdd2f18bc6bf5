"""What the folders of a source mean: which name splits, and which name classes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardkit.errors import UsageError
from shardkit.format.layout import is_split_name
from shardkit.options import PackOptions
from shardkit.text import counted, some

TRAINING = ("train", "training")
SPLIT_FOLDERS = frozenset({*TRAINING, "val", "valid", "validation", "test", "testing"})
USUAL_SPLITS = SPLIT_FOLDERS | {"dev", "eval"}  # enough for a warning

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(SPLIT_FOLDERS))})(?![a-z])")

Path = tuple[str, ...]

_CHOICES: dict[str, Callable[[Path], str | None]] = {
    "top": lambda path: path[0] if path else None,
    "parent": lambda path: path[-1] if path else None,
    "path": lambda path: "/".join(path) or None,
    "none": lambda path: None,
}


class Layout(NamedTuple):
    """For each folder that holds images, its split and its class. None where it names none."""

    splits: list[str | None]
    labels: list[str | None]
    warnings: list[str]


def read_layout(folders: Sequence[str], source: str, options: PackOptions) -> Layout:
    """Read `folders`, which like `source` are relative to the image root."""
    above = tuple(source.split("/")) if source else ()
    paths = [tuple(folder.split("/")) if folder else () for folder in folders]
    # The folders between the image root and the source count only if they start with a split.
    if above and above[0].lower() not in SPLIT_FOLDERS:
        paths = [path[len(above) :] for path in paths]
    warnings: list[str] = []
    splits: list[str | None] = [None] * len(paths)
    if _tops_are_splits(paths, options, warnings):
        splits = [path[0].lower() if path else None for path in paths]
        paths = [path[1:] for path in paths]
    elif options.labels == "parent" and not any(paths):
        paths = [above for _ in paths]
    if not any(splits) and not warnings and not options.split_name and (pair := _split_like(paths)):
        warnings.append(
            f"The folders {some(pair)} look like splits, but were not read as such. If they are, "
            "pack each with --split-name and --append, or rename them and put them at the top."
        )

    if not options.labels and not options.label_pattern and any(len(path) > 1 for path in paths):
        raise UsageError(_ask_for_labels(paths))
    choose = _CHOICES["none" if options.label_pattern else options.labels or "top"]
    labels = [choose(path) for path in paths]
    if not options.labels and len(classes := set(labels) - {None}) == 1 and not options.append:
        warnings.append(
            f"There is only one class, {classes.pop()}. If that folder just wraps the images, give "
            "it as the source, or use --labels none or --label-pattern."
        )
    return Layout(splits, labels, warnings)


def _tops_are_splits(paths: list[Path], options: PackOptions, warnings: list[str]) -> bool:
    """Tell train/ the split from train/ the class, which CIFAR-100 has."""
    tops = {path[0] for path in paths if path}
    known = {top for top in tops if top.lower() in SPLIT_FOLDERS}
    others = sorted(tops - known)
    if not known or not others:
        return bool(known)
    nested = any(len(path) > 1 and path[0] in known for path in paths)
    if len(known) > 1 and (nested or len(others) < len(known)):
        if unfit := [top for top in others if not is_split_name(top.lower())]:
            raise UsageError(
                f"Beside the splits {some(sorted(known))} lie images in {some(unfit)}, which "
                "cannot name a split. Rename it with letters, digits and _, or leave it out with a "
                f"quoted glob as the source: 'FOLDER/{{{','.join(sorted(known))}}}/**'."
            )
        warnings.append(f"Beside {some(sorted(known))}, these became splits too: {some(others)}.")
        return True
    vehicle = {top.lower() for top in known} == {"train"} and not nested and len(others) > 2
    if not vehicle and not options.split_name:
        warnings.append(
            f"{some(sorted(known))} was not read as a split, because it lies beside "
            f"{some(others)}. If it is one, pack each folder with --split-name and --append."
        )
    return False


def _split_like(paths: list[Path]) -> list[str]:
    """Return a pair such as `seg_train` and `seg_test`, but not `toy_train` and `test_tube`."""
    alike: dict[str, dict[bool, str]] = {}
    for name in sorted({name for path in paths for name in path}):
        if word := _SPLIT_WORD.search(name.lower()):
            rest = re.sub(r"[\W\d_]", "", _SPLIT_WORD.sub("", name.lower(), 1))
            alike.setdefault(rest, {}).setdefault(word[0] in TRAINING, name)
    return next(([pair[True], pair[False]] for pair in alike.values() if len(pair) == 2), [])


def _ask_for_labels(paths: list[Path]) -> str:
    deep = min(path for path in paths if len(path) > 1)
    lines = [f"Images lie deeper than class folders, as in {'/'.join(deep)}/. Choose the labels:"]
    for choice, choose in _CHOICES.items():
        classes = sorted({label for path in paths if (label := choose(path))})
        gives = f"{counted(len(classes), 'class', 'classes')}: {some(classes)}"
        lines.append(f"  --labels {choice:<7}{gives if classes else 'no labels'}")
    tops = {path[0] for path in paths if path}
    if len(tops) == 1:
        lines.append(f"All of them are under {deep[0]}/. If it only wraps them, give it as SOURCE.")
    elif any(_SPLIT_WORD.search(top.lower()) for top in tops):
        lines.append("If the top folders are splits, pack each with --split-name and --append.")
    return "\n".join(lines)
